"""The Onnxifi operator: a net inside an operator, which runs on the chosen backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fakelowp.backends import Backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.caffe2.offloading.backend import chosen_backend
from fakelowp.caffe2.offloading.planning import converted
from fakelowp.checking.programs import Compiled
from fakelowp.deadlines import outside_deadline
from fakelowp.errors import Error
from fakelowp.float_flags import process_flags
from fakelowp.frontends.caffe2.arguments import Arguments
from fakelowp.frontends.caffe2.blobs import Blob, Int8Tensor, to_blob, to_tensors
from fakelowp.frontends.caffe2.draft import Draft
from fakelowp.frontends.caffe2.evaluating import look_up
from fakelowp.frontends.caffe2.nets import draft_for, translate_all
from fakelowp.frontends.caffe2.operators import roles
from fakelowp.frontends.caffe2.reading import parse_net
from fakelowp.frontends.caffe2.schema import OperatorDef
from fakelowp.frontends.caffe2.steps import free_inputs, single_assignment
from fakelowp.graph import Graph, Tensors, TensorType

Program = Callable[[Tensors], Tensors]

_MOST_PROGRAMS = 16


@dataclass(frozen=True)
class OffloadedRun:
    backend: Backend
    graph: Graph
    feeds: Tensors


class OnnxifiOperator:
    """Pads short inputs to the hinted shapes, and compiles on first use, when their types are known."""

    last_run: ClassVar[OffloadedRun | None] = None

    @outside_deadline
    def __init__(self, op: OperatorDef, blobs: Mapping[str, Blob | None]) -> None:
        self._op, self._arguments = op, Arguments(op)
        self._net = parse_net(self._arguments.data("onnx_model"), "the Onnxifi operator's onnx_model")
        self._steps, _ = single_assignment(self._net.op)
        self._inputs, self._outputs = self._arguments.texts("input_names"), list(self._net.external_output)
        names = self._arguments.texts("initializers")
        self._weights = {name: look_up(blobs, name, "the weights of an Onnxifi operator") for name in names}
        described = Arguments(self._net)
        tensors = described.tensors("input_shape_info") + described.tensors("input_qshape_info")
        self._shapes = {tensor.name: tuple(tensor.dims) for tensor in tensors}
        is_whole = {*free_inputs(self._steps), *self._inputs} <= self._shapes.keys() & {*self._inputs, *names}
        if not is_whole or (len(op.input), len(op.output)) != (len(self._inputs), len(self._outputs)):
            raise Error("an Onnxifi operator does not match the net inside it; run onnxifi_caffe2_net again")
        self._backend = chosen_backend()
        # A library compiles once, at the bounds, and reads only as many indices as the lengths add up to.
        self._ragged = set() if abilities_of(self._backend).compile_net else self._find_ragged()
        self._programs: dict[object, tuple[Graph, Program]] = {}

    def _find_ragged(self) -> set[str]:
        """An embedding's inputs other than its lengths. Our engines would take padding there for data."""
        ragged: set[str] = set()
        for step in reversed(self._steps):
            if "Lengths" in step.op.type:
                ragged.update(name for name, role in roles(step).items() if role != "lengths")
            elif ragged.intersection(step.outputs):
                ragged.update(step.inputs)
        return ragged

    @outside_deadline
    def __call__(self, blobs: Mapping[str, Blob | None]) -> dict[str, Blob]:
        given = zip(self._inputs, self._op.input, strict=True)
        real = {name: self._fitted(name, look_up(blobs, blob, "an Onnxifi operator")) for name, blob in given}
        padded = {name: self._padded(name, blob) for name, blob in real.items()}
        results = self._run(padded)
        if self._arguments.integer("adjust_output_batch", 0) and any(
            real[name] is not padded[name] for name in real
        ):
            results = self._trimmed(results, real)
        return {
            blob: to_blob(name, results) for name, blob in zip(self._outputs, self._op.output, strict=True)
        }

    def _fitted(self, name: str, blob: Blob) -> Blob:
        """The blob with the hint's rank. Only its first axis may be short."""
        array, shape = _codes(blob), self._shapes[name]
        if [size for size in array.shape if size != 1] == [size for size in shape if size != 1]:
            return _with_codes(blob, array.reshape(shape))
        if array.ndim != len(shape) or array.shape[1:] != shape[1:] or array.shape[0] > shape[0]:
            raise Error(
                f"{name!r} has the shape {list(array.shape)}, but the Onnxifi operator was made for "
                f"{list(shape)} or fewer rows (ONNXIFI_STATUS_INVALID_SHAPE)"
            )
        return blob

    def _padded(self, name: str, blob: Blob) -> Blob:
        array, shape = _codes(blob), self._shapes[name]
        if array.shape == shape or name in self._ragged:
            return blob
        return _with_codes(blob, np.pad(array, [(0, shape[0] - len(array))] + [(0, 0)] * (array.ndim - 1)))

    def _run(self, fed: Mapping[str, Blob]) -> Tensors:
        draft, tensors = draft_for(fed, self._weights, self._steps), to_tensors(fed)
        feeds = {name: tensors.pop(name) for name in draft.inputs}
        key = (*draft.inputs.values(), *(array.tobytes() for array in tensors.values()))
        if key not in self._programs:
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            translate_all(draft, self._steps)
            graph = converted(draft.graph(self._outputs), self._backend)
            self._programs[key] = graph, self._compile(graph, draft)
        graph, program = self._programs[key]
        OnnxifiOperator.last_run = OffloadedRun(self._backend, graph, feeds)
        results = program({name: feeds[name] for name in graph.inputs})
        return {
            name: graph.constants[name]
            if name in graph.constants
            else _as_declared(results[name], graph.types[name])
            for name in graph.outputs
        }

    def _compile(self, graph: Graph, draft: Draft) -> Program:
        """An ONNXIFI library gets the user's own operators, and any other backend the graph."""
        compile_net = abilities_of(self._backend).compile_net
        if not compile_net:
            return Compiled(self._backend, graph) if graph.nodes else lambda feeds: dict(feeds)
        outputs = {name: draft.type(name) for name in graph.outputs}
        sequence, timeout = self._arguments.integer("max_seq_size", 1), self._arguments.integer("timeout", 0)
        with process_flags:
            program = compile_net(self._net, graph.inputs, draft.constants, outputs, sequence, timeout)
        return process_flags(program)

    def _trimmed(self, results: Tensors, real: Mapping[str, Blob]) -> Tensors:
        """Cuts each output to the shape that it would have had without padding."""
        draft = draft_for(real, self._weights, self._steps)
        try:
            translate_all(draft, self._steps)
        except Error:
            return results  # the net fixes the batch, as with a Reshape, so its outputs have no short form
        shapes = {name: draft.known_shape(name) or () for name in results}
        return {name: np.asarray(results[name][tuple(map(slice, shapes[name]))]) for name in results}


def _codes(blob: Blob) -> np.ndarray:
    return blob.data if isinstance(blob, Int8Tensor) else blob


def _with_codes(blob: Blob, array: np.ndarray) -> Blob:
    return blob._replace(data=array) if isinstance(blob, Int8Tensor) else array


def _as_declared(array: np.ndarray, declared: TensorType) -> np.ndarray:
    """`exact` and wide profiles return a wider type than the next operator expects."""
    with np.errstate(over="ignore"):
        return np.asarray(array, declared.dtype)
