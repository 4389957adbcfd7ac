"""A predict net, its init net and its feeds as a graph."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.frontends.caffe2.arguments import Arguments
from fakelowp.frontends.caffe2.blobs import (
    Blob,
    dtype_of,
    parameter_names,
    to_blob,
    to_native_blob,
    to_tensors,
)
from fakelowp.frontends.caffe2.draft import Draft
from fakelowp.frontends.caffe2.evaluating import Evaluator
from fakelowp.frontends.caffe2.operators import check, input_roles, results, translate
from fakelowp.frontends.caffe2.reading import as_net
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef
from fakelowp.frontends.caffe2.steps import NetStep, free_inputs, single_assignment, with_aliases_copied
from fakelowp.frontends.tensor_files import UNNAMED
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.graph.shapes import checked_shape

_DECIDE_SHAPES = ("shape", "sizes", "starts", "ends", "like", "tiles", "axis")


def graph_from_nets(
    predict: Any, init: Any = None, feeds: Mapping[str, Any] | None = None
) -> tuple[Graph, Tensors]:
    """The graph, for the feeds' shapes, and the feeds by the names of its inputs.

    What the init net writes is a constant, unless it is fed. An Int8 feed `q` is an Int8Tensor, or
    `q` (or `q.data`), `q.scale` and `q.zero_point`; the last two become constants.
    """
    net = as_net(predict)
    if not net.op:
        raise Error(
            f"{predict if isinstance(predict, PathLike) else f'the net {net.name!r}'} has no operators"
        )
    for step in single_assignment(net.op)[0]:
        check(step)
    steps, latest = single_assignment(with_aliases_copied(net.op))
    reads = free_inputs(steps)
    fed, weights = _fed_and_weights(net, reads, [] if init is None else as_net(init).op, feeds or {})
    declared = {} if feeds else {name: type for name, type in _declared(net).items() if name not in weights}
    available = {*fed, *weights, *declared}
    for name in (name for name in reads if name not in available):
        raise Error(
            f"the blob {name!r} is neither an input nor made by an init net; "
            "a Caffe2 net declares no shapes, so give the inputs (--inputs) and the weights (--init-net)"
        )
    for name in (name for name in net.external_output if name not in available and name not in latest):
        raise unknown("external output", name, latest, f"the net {net.name!r}")

    # A tensor has one name. Where an input is overwritten, the result keeps it and the input yields.
    swaps = {old: new for pair in latest.items() for old, new in (pair, pair[::-1])}
    steps = [step.with_names(swaps) for step in steps]
    fed, weights, declared = (_with_keys(each, swaps) for each in (fed, weights, declared))
    draft = draft_for(fed, weights, steps)
    draft.add_inputs(declared)
    draft.refuses_misspellings = True
    translate_all(draft, steps)
    graph = draft.graph(net.external_output or final_results(steps), net.name)
    return graph, {name: array for name, array in to_tensors(fed).items() if name in graph.inputs}


def _with_keys(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}


def _fed_and_weights(
    net: NetDef, reads: list[str], init_ops: Sequence[OperatorDef], feeds: Mapping[str, Any]
) -> tuple[dict[str, Blob], dict[str, Blob]]:
    names = {*net.external_input, *reads, *(name for op in init_ops for name in op.input)}
    named = _named(feeds, [*net.external_input] or reads, init_ops)
    fed = _blobs(named, names, keep_float64=all(op.type == "DivFakeFp16" for op in net.op))
    blobs, random = dict(fed), np.random.default_rng(0)
    for op in init_ops:
        blobs |= Evaluator(op, random)(blobs)
    return fed, {name: blob for name, blob in blobs.items() if name not in fed}


def draft_for(fed: Mapping[str, Blob], weights: Mapping[str, Blob], steps: Sequence[NetStep] = ()) -> Draft:
    """Scales, zero points and integers that decide a shape in `steps` are constants even if fed."""
    tensors, roles = to_tensors(fed), input_roles(steps)
    varying = [x for x in fed if roles.get(x) not in _DECIDE_SHAPES or tensors[x].dtype.kind != "i"]
    inputs = {name: TensorType.of(tensors.pop(name)) for name in varying}
    return Draft(inputs, to_tensors(weights) | tensors)


def translate_all(draft: Draft, steps: Sequence[NetStep]) -> None:
    draft.names.update(name for step in steps for name in step.outputs)
    for step in steps:
        translate(draft, step)


def final_results(steps: Sequence[NetStep]) -> list[str]:
    """What a net without external outputs is for: the results that nothing reads."""
    read = {name for step in steps for name in step.inputs}
    return [name for step in steps for name in results(step) if name not in read]


def _named(feeds: Mapping[str, Any], inputs: list[str], init_ops: Sequence[OperatorDef]) -> dict[str, Any]:
    """Unnamed feeds go to the inputs that the init net lacks, or to the first ones if it has placeholders."""
    made = {name for op in init_ops for name in op.output}
    order = [name for name in inputs if name not in made] or inputs
    positions = {UNNAMED.format(position): name for position, name in enumerate(order)}
    return _with_keys(feeds, positions | {name: name for name in inputs})


def _blobs(feeds: Mapping[str, Any], names: set[str], keep_float64: bool) -> dict[str, Blob]:
    tensors: Tensors = {}
    for key, value in feeds.items():
        name = key if key in names else key.removesuffix(".data")
        tensors |= to_tensors({name: to_native_blob(value, name)})
    for name, array in tensors.items():
        if array.dtype == np.float64 and not keep_float64:  # Caffe2 is float32, whatever NumPy saved
            with np.errstate(over="ignore"):
                tensors[name] = array.astype(np.float32)
    parameters = {each for name in names & tensors.keys() for each in parameter_names(name)}
    for name in tensors.keys() - names - parameters:
        raise unknown("input", name, names)
    return {name: to_blob(name, tensors) for name in tensors if name in names}


def _declared(net: NetDef) -> dict[str, TensorType]:
    """A net that was cut out for ONNXIFI does describe its inputs."""
    return {
        tensor.name: TensorType(dtype_of(tensor.data_type), checked_shape(tensor.dims, repr(tensor.name)))
        for tensor in Arguments(net).tensors("input_shape_info")
    }
