"""A predict net, its init net and its feeds as a graph."""

from collections.abc import Mapping, Sequence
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
from fakelowp.frontends.caffe2.operators import check, results, translate
from fakelowp.frontends.caffe2.reading import as_net
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.frontends.caffe2.steps import Step, free_inputs, single_assignment
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.graph.limits import checked_shape


def graph_from_nets(
    predict: Any, init: Any = None, feeds: Mapping[str, Any] | None = None
) -> tuple[Graph, Tensors]:
    """The graph, for the feeds' shapes, and those feeds that are its inputs.

    What the init net writes is a constant, unless it is fed. An Int8 feed `q` is an Int8Tensor, or
    `q` (or `q.data`), `q.scale` and `q.zero_point`; the last two become constants.
    """
    net = as_net(predict)
    if not net.op:
        raise Error(f"the net {net.name!r} has no operators")
    steps, latest = single_assignment(net.op)
    for step in steps:
        check(step)
    init_ops = [] if init is None else as_net(init).op
    names = {*net.external_input, *free_inputs(steps), *(name for op in init_ops for name in op.input)}
    fed = _blobs(feeds or {}, names, keep_float64=all(op.type == "DivFakeFp16" for op in net.op))
    weights = dict(fed)
    random = np.random.default_rng(0)
    for op in init_ops:
        weights |= Evaluator(op, random)(weights)
    weights = {name: blob for name, blob in weights.items() if name not in fed}

    declared = {} if feeds else _declared_inputs(net)
    for name in free_inputs(steps):
        if name not in fed and name not in weights and name not in declared:
            raise Error(
                f"the blob {name!r} is neither an input nor made by an init net; "
                "a Caffe2 net declares no shapes, so give the inputs (--inputs) and the weights (--init-net)"
            )
    draft = draft_for(fed, weights)
    draft.add_inputs({name: type for name, type in declared.items() if name not in weights})
    outputs = [latest.get(name, name) for name in net.external_output] or final_results(steps)
    for name in outputs:
        if name not in draft.names and name not in latest.values():
            raise unknown("external output", name, latest, f"the net {net.name!r}")
    translate_all(draft, steps)
    graph = draft.graph(outputs, net.name)
    return graph, {name: array for name, array in to_tensors(fed).items() if name in graph.inputs}


def draft_for(fed: Mapping[str, Blob], weights: Mapping[str, Blob]) -> Draft:
    """Scales and zero points are constants even where the codes are fed, as they are for a compiler."""
    tensors = to_tensors(fed)
    inputs = {name: TensorType.of(tensors.pop(name)) for name in fed}
    return Draft(inputs, to_tensors(weights) | tensors)


def translate_all(draft: Draft, steps: Sequence[Step]) -> None:
    draft.names.update(name for step in steps for name in step.outputs)
    for step in steps:
        translate(draft, step)


def final_results(steps: Sequence[Step]) -> list[str]:
    """What a net without external outputs is for: the results that nothing reads."""
    read = {name for step in steps for name in step.inputs}
    return [name for step in steps for name in results(step) if name not in read]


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


def _declared_inputs(net: NetDef) -> dict[str, TensorType]:
    """A net that was cut out for ONNXIFI does describe its inputs."""
    return {
        tensor.name: TensorType(dtype_of(tensor.data_type), checked_shape(tensor.dims, repr(tensor.name)))
        for tensor in Arguments(net).tensors("input_shape_info")
    }
