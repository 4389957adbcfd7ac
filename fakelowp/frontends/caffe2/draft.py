"""A graph under construction, and one operator's view of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.caffe2.arguments import Arguments
from fakelowp.frontends.caffe2.blobs import parameter_names, parameter_tensors
from fakelowp.frontends.caffe2.steps import NetStep
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.inference import Inference, static_shape
from fakelowp.graph.model import claim_name
from fakelowp.graph.program import PlannedProgram
from fakelowp.profiles import load_builtin

NATIVE = "fp32,fma=false"  # the arithmetic of Caffe2's plain operators


def on_the_reference(graph: Graph) -> PlannedProgram:
    from fakelowp.reference import ReferenceEngine

    return PlannedProgram(graph, load_builtin(NATIVE), ReferenceEngine())


class UnknownShape(Unsupported):
    """Translation needs a shape that depends on data, or on an input that nobody described."""


class Draft:
    def __init__(
        self,
        inputs: Mapping[str, TensorType],
        constants: Mapping[str, np.ndarray],
        random: np.random.Generator | None = None,
    ) -> None:
        self.inputs, self.constants = dict(inputs), dict(constants)
        self.nodes: list[Node] = []
        self.names = {*inputs, *constants}  # every name in use, or soon to be
        self.channels_first: dict[str, str] = {}  # for an NHWC tensor, the NCHW one that it came from
        self.quantised: set[str] = set()  # the Int8 blobs whose scales are computed, not constants
        self.refuses_misspellings = False  # Caffe2 itself ignored them, and old tests may rely on that
        self._random = random
        self._inference = Inference(inputs, {})
        self._typed_nodes = 0

    @cached_property
    def random(self) -> np.random.Generator:
        return self._random or np.random.default_rng(0)

    def add_inputs(self, types: Mapping[str, TensorType]) -> None:
        self.inputs.update(types)
        self._inference.types.update(types)
        self.names.update(types)

    def fresh(self, name: str) -> str:
        return claim_name(name, self.names)

    def type(self, name: str) -> TensorType:
        """Inference is slow and one operator alone never needs it, so it catches up on demand."""
        if name in self.constants:
            return TensorType.of(self.constants[name])
        inference = self._inference
        if name not in inference.types:
            for node in self.nodes[self._typed_nodes :]:
                for each in self.constants.keys() & node.inputs:
                    inference.add_constant(each, self.constants[each])
                inference.add_node(node)
            self._typed_nodes = len(self.nodes)
        return inference.types.get(name, TensorType())

    def rename(self, start: int, names: Mapping[str, str]) -> None:
        """Renames tensors in the nodes from `start` on."""
        for at, node in enumerate(self.nodes[start:], start):
            inputs, outputs = (
                tuple(names.get(each, each) for each in side) for side in (node.inputs, node.outputs)
            )
            self.nodes[at] = replace(node, inputs=inputs, outputs=outputs)
        self._typed_nodes = min(self._typed_nodes, start)

    def known_shape(self, name: str) -> tuple[int, ...] | None:
        return static_shape(self.type(name))

    def is_quantised(self, name: str) -> bool:
        return name in self.quantised or all(each in self.constants for each in parameter_names(name))

    def tensors_of(self, blob: str) -> tuple[str, ...]:
        return (blob, *parameter_names(blob)) if self.is_quantised(blob) else (blob,)

    def graph(self, blobs: Iterable[str], name: str = "", mixed: bool | None = None) -> Graph:
        """The graph that computes these blobs."""
        outputs = tuple(each for blob in dict.fromkeys(blobs) for each in self.tensors_of(blob))
        return Graph(tuple(self.nodes), self.inputs, outputs, self.constants, name or "net", mixed).pruned()


class Site:
    """Where one operator is translated. Every node that it adds has the operator's pin.

    So a Transpose or a Reshape rounds an input just as the operator that it serves would.
    """

    def __init__(self, draft: Draft, step: NetStep, pinned: str = "") -> None:
        self.draft, self.op, self.pinned = draft, step.op, pinned
        self.inputs, self.outputs = step.inputs, step.outputs
        self.arguments = Arguments(step.op)
        self.grid: tuple[float, int] | None = None  # an output's scale and zero point, over the arguments
        self.name = step.outputs[0] if step.op.name in ("", step.outputs[0]) else draft.fresh(step.op.name)

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self.draft.known_shape(name)
        if shape is None:
            raise UnknownShape(f"the shape of {name!r} does not follow from the net's inputs")
        return shape

    def rank(self, name: str) -> int:
        return len(self.shape(name))

    def dtype(self, name: str) -> np.dtype:
        dtype = self.draft.type(name).dtype
        return np.dtype(np.float32) if dtype is None else dtype

    def axis(self, rank: int, default: int, name: str = "axis") -> int:
        axis = self.arguments.integer(name, default)
        if not -rank <= axis < rank:
            raise Error(f"{name} is {axis}, which is out of range for {rank} axes")
        return axis % rank

    def is_channels_last(self) -> bool:
        order = self.arguments.text("order", "NCHW").upper()
        if order not in ("NCHW", "NHWC"):
            raise Error(f"order must be NCHW or NHWC, not {order!r}")
        return order == "NHWC"

    def whole_numbers(self, argument: str, position: int) -> tuple[int, ...]:
        """A list that Caffe2 takes as an argument or else as an input."""
        if position >= len(self.inputs):
            return self.arguments.integers(argument)
        return tuple(map(int, self.weight(self.inputs[position]).ravel()))

    def weight(self, name: str) -> np.ndarray:
        """A constant, or what the net works out from constants and shapes alone."""
        if name in self.draft.constants:
            return self.draft.constants[name]
        if (graph := self.draft.graph([name], mixed=True)).inputs:
            raise UnknownShape(f"{name!r} decides a shape or a layout, so it must follow from the weights")
        return on_the_reference(graph)({})[name]

    def quantised(self, name: str) -> tuple[str, str, str]:
        if not self.draft.is_quantised(name):
            raise Error(f"{name!r} must be an Int8 blob: codes with {' and '.join(parameter_names(name))}")
        return name, *parameter_names(name)

    def output_quantisation(self, like: str = "") -> tuple[str, str]:
        """Gives the first output the scale and zero point in the arguments, or else those of `like`."""
        old = [
            self.draft.constants.get(name, np.array(otherwise)).item()
            for name, otherwise in zip(parameter_names(like), (1, 0), strict=True)
        ]
        scale = self.arguments.number("Y_scale", old[0])
        zero_point = self.arguments.integer("Y_zero_point", old[1])
        self.draft.constants.update(parameter_tensors(self.outputs[0], *self.grid or (scale, zero_point)))
        return parameter_names(self.outputs[0])

    def constant(self, role: str, value: Any, dtype: Any = np.int64) -> str:
        name = self.draft.fresh(f"{self.name}/{role}")
        with np.errstate(over="ignore"):
            self.draft.constants[name] = np.array(value, dtype)
        return name

    def fill(self, position: int, array: np.ndarray) -> None:
        """Makes an output a constant, if the operator has that output."""
        if position < len(self.outputs):
            self.draft.constants[self.outputs[position]] = array

    def emit(self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> None:
        """The node that does the operator's own work, and bears its name."""
        self.draft.nodes.append(
            Node(op, tuple(inputs), tuple(outputs), attributes, self.name, pinned=self.pinned)
        )

    def finish(self, op: str, *inputs: str, **attributes: Any) -> None:
        self.emit(op, inputs, self.outputs[:1], **attributes)

    def temporary(self, role: str) -> str:
        return self.draft.fresh(f"{self.name}/{role}")

    def step(self, role: str, op: str, *inputs: str, into: str = "", **attributes: Any) -> str:
        """A node that serves the main one."""
        name = self.temporary(role)
        self.draft.nodes.append(Node(op, inputs, (into or name,), attributes, name, pinned=self.pinned))
        return into or name

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> str:
        """As `step`. A float is a constant of the first operand's type, and a list of integers is int64."""

        def name_of(each: Any) -> str:
            if isinstance(each, float):
                return self.constant("number", each, self.dtype(operands[0]))
            return (
                each
                if isinstance(each, str)
                else self.constant("constant", each, getattr(each, "dtype", np.int64))
            )

        return self.step(op.lower(), op, *map(name_of, operands), **attributes)

    def several(self, count: int, op: str, /, *inputs: str, **attributes: Any) -> list[str]:
        self.emit(op, inputs, outputs := [self.temporary(op.lower()) for _ in range(count)], **attributes)
        return outputs

    def cast(self, name: str, dtype: Any) -> str:
        return self("Cast", name, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reduced(self, op: str, name: str, axes: Iterable[int], keepdims: int = 0) -> str:
        return self(op, name, list(axes), keepdims=keepdims, noop_with_empty_axes=1)

    def through(self, translate: Callable[["Site"], None], *inputs: str) -> str:
        """The result of another operator that has this one's arguments."""
        inner = copy(self)
        inner.inputs, inner.outputs = inputs, (self.temporary("inner"),)
        translate(inner)
        return inner.outputs[0]

    def reshaped(self, role: str, name: str, shape: Sequence[int], into: str = "") -> str:
        if not into and self.shape(name) == tuple(shape):
            return name
        return self.step(role, "Reshape", name, self.constant(f"{role}/shape", shape), into=into, allowzero=1)

    def finish_as(
        self, shape: Sequence[int], natural: Sequence[int], op: str, *inputs: str, **attributes: Any
    ) -> None:
        """As `finish`, for a node whose result has the shape `natural` and must have `shape`."""
        if tuple(shape) == tuple(natural):
            self.finish(op, *inputs, **attributes)
            return
        flat = self.temporary("flat")
        self.emit(op, inputs, [flat], **attributes)
        self.reshaped("unflatten", flat, shape, into=self.outputs[0])

    def to_channels_first(self, role: str, name: str) -> str:
        if not self.is_channels_last() or (rank := self.rank(name)) < 3:
            return name
        return self.draft.channels_first.get(name) or self.step(
            role, "Transpose", name, perm=(0, rank - 1, *range(1, rank - 1))
        )

    def finish_in_order(self, op: str, x: str, *parameters: str, **attributes: Any) -> None:
        """As `finish`, for an NCHW node where the operator may be NHWC."""
        moved = self.to_channels_first("input", x)
        if moved == x:
            self.finish(op, x, *parameters, **attributes)
            return
        result = self.draft.channels_first[self.outputs[0]] = self.temporary("nchw")
        self.emit(op, (moved, *parameters), [result], **attributes)
        self.step("nhwc", "Transpose", result, into=self.outputs[0], perm=(0, *range(2, self.rank(x)), 1))


@dataclass(frozen=True)
class Translator:
    """A Caffe2 operator. In its signature `?` marks an optional blob and `...` any number of them.

    These names also say what an input holds: `indices`, `lengths`, `table` (row-wise quantised) and
    anything that starts with `q` (Int8). An output that starts with `_` is a by-product.
    """

    signature: str
    translate: Callable[[Site], None]

    @cached_property
    def inputs(self) -> list[str]:
        return self.signature.split("->")[0].split()

    @cached_property
    def outputs(self) -> list[str]:
        return self.signature.split("->")[1].split()


def plain(op: str, **defaults: float) -> Callable[[Site], None]:
    """The translation of an operator that ONNX has too, with these float attributes."""

    def translate(site: Site) -> None:
        attributes = {name: site.arguments.number(name, default) for name, default in defaults.items()}
        site.finish(op, *site.inputs, **attributes)

    return translate


def composed(signature: str, formula: Callable[..., str | Sequence[str]]) -> Translator:
    """An operator that is a formula of others. It takes the site and the inputs, and gives the results."""

    def translate(site: Site) -> None:
        start, results = len(site.draft.nodes), formula(site, *site.inputs)
        made, names = {name for node in site.draft.nodes[start:] for name in node.outputs}, {}
        for result, output in zip(
            [results] if isinstance(results, str) else results, site.outputs, strict=False
        ):
            names[result if result in made and result not in names else site("Identity", result)] = output
        site.draft.rename(start, names)

    return Translator(signature, translate)
