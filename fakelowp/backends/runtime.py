"""What the backends for other people's runtimes have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fakelowp.backends.protocol import Abilities, Program
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.nodes import list_by_operator
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role

# Axes, sizes and limits are this small, and a runtime may need their values to accept a node.
_SMALL = 64
_REMEMBERED_ANSWERS = 4096


@dataclass(frozen=True)
class Shortcuts:
    """The ways of computing below a graph's types that a runtime is allowed. GPUs take some by default."""

    tf32: bool = False  # fp32 products read TF32
    bf16_products: bool = False  # fp32 products on a CPU read bf16
    reduced_reduction: bool = False  # partial sums of fp16 and bf16 products are added in those types
    fp16_accumulation: bool = False  # fp16 products accumulate in fp16 throughout

    @classmethod
    def parse(cls, **options: str) -> "Shortcuts":
        for key, text in options.items():
            if text.lower() not in ("true", "false", "1", "0"):
                raise Error(f"{key} must be true or false, not {text!r}")
        return cls(**{key: text.lower() in ("true", "1") for key, text in options.items()})


class Runtime(ABC):
    """A runtime is asked itself whether it supports a node, so that no table here can go stale."""

    # How the runtime's own error messages say that it lacks something.
    refusal: re.Pattern[str]

    def __init__(self, runtime: str) -> None:
        self.name = self._runtime = runtime  # the loader adds the options to `name`
        self._answers: dict[str, bool] = {}

    def _declare(self, versions: Mapping[str, str], **abilities: Any) -> None:
        self.abilities = Abilities(versions, why_unsupported=self._why_unsupported, **abilities)

    @abstractmethod
    def compile(self, graph: Graph) -> Program: ...

    @abstractmethod
    def _knows(self, node: Node, graph: Graph) -> bool:
        """Whether the node is worth trying."""

    def _try(self, graph: Graph) -> None:
        """Takes a graph of one node far enough to raise Unsupported."""
        self.compile(graph)({name: np.ones(type.shape, type.dtype) for name, type in graph.inputs.items()})  # type: ignore[arg-type]

    def supports(self, node: Node, graph: Graph) -> bool:
        if not self._knows(node, graph):
            return False
        alone = _alone(node, graph)
        if alone is None:
            return True
        if len(self._answers) > _REMEMBERED_ANSWERS:
            self._answers.clear()
        key = _signature(alone)
        if key not in self._answers:
            self._answers[key] = not self._refusal(alone)
        return self._answers[key]

    def _why_unsupported(self, graph: Graph, position: int) -> str:
        """The runtime's own message for refusing the node at this position; "" if it was never asked."""
        node = graph.nodes[position]
        alone = _alone(node, graph) if self._knows(node, graph) else None
        return self._refusal(alone) if alone else ""

    def _refusal(self, alone: Graph) -> str:
        try:
            self._try(alone)
        except Error as error:  # any other failure is a finding, which the real run will make
            return str(error) if isinstance(error, Unsupported) else ""
        return ""

    def _require_known(self, graph: Graph) -> None:
        if lacking := [node for node in graph.nodes if not self._knows(node, graph)]:
            raise Unsupported(f"{self._runtime} does not support {list_by_operator(lacking)}")

    @contextmanager
    def _failing_as(self, kind: type[BackendFailure]) -> Iterator[None]:
        """Turns the runtime's exceptions into Unsupported if they are refusals, and else into `kind`."""
        try:
            yield
        except Exception as error:
            # A second interpreter's exceptions arrive as plain failures.
            if isinstance(error, Error) and type(error) is not BackendFailure:
                raise
            text = str(error).strip() or type(error).__name__
            lines = [line.strip() for line in text.splitlines()]
            refusal = next(filter(self.refusal.search, lines), None)
            if refusal or isinstance(error, NotImplementedError):
                raise Unsupported(f"{self._runtime}: {_brief(refusal or lines[0])}") from error
            cause = next(
                (line for line in lines if "error:" in line.lower() and "Traceback" not in line), lines[0]
            )
            raise kind(_brief(cause), getattr(error, "stderr", "") or text) from error


def _brief(line: str) -> str:
    return line if len(line) <= 360 else f"{line[:150]} ... {line[-200:]}"


@default_flags
def declared_feeds(graph: Graph, feeds: Mapping[str, np.ndarray]) -> Tensors:
    """The feeds in the graph's order and declared types, in C order."""
    if missing := [name for name in graph.inputs if name not in feeds]:
        raise Error(f"the input {missing[0]!r} is missing")
    with np.errstate(all="ignore"):
        return {name: np.asarray(feeds[name], type.dtype, order="C") for name, type in graph.inputs.items()}


def _alone(node: Node, graph: Graph) -> Graph | None:
    """The node as a graph, unless it depends on more of its surroundings than their types."""
    if node.subgraphs:  # on made-up inputs, a loop might never end
        return None
    inputs, constants = {}, {}
    for name in filter(None, node.inputs):
        type = graph.types.get(name)
        if name in graph.constants and graph.constants[name].size <= _SMALL:
            constants[name] = graph.constants[name]
        elif type and type.is_static and (name in graph.inputs or not _may_be_shape(type)):
            inputs[name] = type
        else:
            return None
    return replace(
        graph, nodes=(node,), inputs=inputs, outputs=tuple(filter(None, node.outputs)), constants=constants
    )


def _may_be_shape(type: TensorType) -> bool:
    return len(type.shape or ()) <= 1 and type.dtype is not None and type.dtype.kind == "i"


def _signature(graph: Graph) -> str:
    def described(value: Any) -> Any:
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value

    (node,) = graph.nodes
    inputs = [described(graph.constants.get(name, graph.inputs.get(name))) for name in node.inputs]
    attributes = {key: described(value) for key, value in node.attributes.items()}
    return repr((node.op, node.domain, graph.opset, inputs, attributes, list(map(bool, node.outputs))))


def differentiable(graph: Graph, tensors: Mapping[str, np.ndarray]) -> list[str]:
    """Those that get a gradient: the float ones, except for running statistics."""
    statistics = {name for node in graph.nodes for name in node.inputs_as(Role.STATISTIC, Role.VARIANCE)}
    return [name for name, array in tensors.items() if format_of(array.dtype) and name not in statistics]
