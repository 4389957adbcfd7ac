"""Runs a graph one node at a time, each under the profile or in fp32 as the caller chooses."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fakelowp.backends.builtin import Emulator
from fakelowp.backends.protocol import Backend, Program
from fakelowp.emulator.engine import EmulatorEngine
from fakelowp.errors import Error
from fakelowp.float_flags import process_flags
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.plan import resolve_as_is
from fakelowp.graph.precision import cast_rule
from fakelowp.graph.program import PlannedProgram
from fakelowp.profiles import Arithmetic, Profile, load_builtin
from fakelowp.profiles.formats import BF16, FP16, FP32, Format, format_of
from fakelowp.records import Role, Trait
from fakelowp.scanning.measures import is_float

REMOVABLE = ("overflow", "underflow", "stall")  # the events that a node can be run without


def widened(profile: Profile) -> Profile:
    """The same recipes, and so the same steps, with no narrow rounding."""
    ieee = {"rounding": "nearest_even", "subnormals": "keep", "overflow": "inf"}
    sums = {"accumulator": "fp32", "fma": True, "alignment_bits": 0, "block": 0}
    return profile.with_knobs(format="fp32", cast="all", **sums, **ieee)


def _spared(profile: Profile, arithmetic: Arithmetic, events: Collection[str]) -> Profile:
    """The same digits with fp32's range, or the same format with sums in fp32, or both."""
    format, accumulator = arithmetic.format, FP32 if "stall" in events else arithmetic.for_sums.format
    names = [each.name for each in (format, accumulator)]
    if "overflow" in events or "underflow" in events:
        names = [
            f"e8m{each.mantissa_bits}" if each.is_narrow else each.name for each in (format, accumulator)
        ]
    plain = replace(profile, tensor_cores=())
    return plain.with_knobs(format=names[0], accumulator=names[1], alignment_bits=0, cast="all")


class Stepper:
    """Each method takes the tensors that are alive and gives the node's outputs.

    With `steps`, it also stores there the named steps inside the node.
    """

    def __init__(self, graph: Graph, profile: Profile, fallback: Backend | None) -> None:
        self.graph, self.profile, self._fallback = graph, profile, fallback
        self._mixed = cast_rule(graph, profile) == "declared"
        self._narrow = replace(profile, rewrites=()).with_knobs(cast=cast_rule(graph, profile))
        self._wide = widened(self._narrow)
        self._plan = resolve_as_is(graph, self._narrow)
        self._steps = {step.node: step for step in self._plan.steps}
        self._wide_programs: dict[Node, Program] = {}
        # Feeds and constants, also once they are reshaped: their first rounding is still to come.
        self.given = {*graph.inputs, *graph.constants}
        self._moves: set[Node] = set()
        for node in graph.nodes:
            self._sort(node)

    def _sort(self, node: Node) -> None:
        if not node.has(Trait.MOVES | Trait.CASTS):
            return
        graph = self.graph
        floats = [name for name in node.inputs if name and self._format(name)]
        given = [name for name in floats if name in self.given]
        if node.has(Trait.CASTS):
            target = self._format(node.outputs[0])
            passes = node.inputs[0] in given and bool(target and (target.is_narrow or not self._mixed))
        else:
            constant = not graph.constant_names.isdisjoint(node.outputs)
            passes = given == floats and (constant or not floats or node.has(Trait.RESHAPES))
        if passes and not any(name in graph.outputs and self._format(name) for name in node.outputs):
            self.given.update(node.outputs)
            self._moves.add(node)
        elif node.has(Trait.MOVES) and floats and not given:
            self._moves.add(node)

    def _format(self, name: str) -> Format | None:
        dtype = self.graph.types[name].dtype
        return FP32 if dtype is None else format_of(dtype)

    def computes(self, node: Node) -> bool:
        """Whether the profile can make any difference to the node."""
        if self._falls_back(node):
            return any(format.is_narrow for name in node.inputs if name and (format := self._format(name)))
        return node not in self._moves and not node.is_custom

    def _falls_back(self, node: Node) -> bool:
        return not Emulator(self._narrow).supports(node, self.graph)

    def arithmetic(self, node: Node, of_result: bool = False) -> Arithmetic:
        """A Cast alone reads in one arithmetic and writes in another."""
        step = self._steps[node]
        if of_result and node.has(Trait.CASTS) and (target := step.outputs[0].format):
            return self._plan.arithmetic_of(node, target)
        return step.arithmetic

    @cached_property
    def _dying(self) -> Mapping[Node, list[str]]:
        return {step.node: frees for step, _, frees in self._plan.schedule}

    def start(self, feeds: Tensors) -> Tensors:
        return {**self.graph.constants, **feeds}

    def start_narrow(self, feeds: Tensors) -> Tensors:
        return {name: self._plan.constant(name) for name in self.graph.constants} | feeds

    def advance(self, node: Node, live: Tensors, outputs: Tensors) -> None:
        live.update(outputs)
        for name in self._dying[node]:
            del live[name]

    def run_wide(self, feeds: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs; and for those that were joined from several tensors, the part of each value."""
        live, parts = self.start(feeds), Tensors()
        numbers = {name: number for number, name in enumerate(self.graph.types, 1)}
        for node in self.graph.nodes:
            outputs = self.wide(node, live)
            parts |= {
                name: array
                for name, array in self._parts(node, live, parts, numbers).items()
                if is_float(outputs[name]) and array.shape == outputs[name].shape
            }
            self.advance(node, live, outputs)
            for name in self._dying[node]:
                parts.pop(name, None)
        dense = {
            name: np.unique(array, return_inverse=True)[1].reshape(array.shape)
            for name, array in parts.items()
        }
        return {name: live[name] for name in self.graph.outputs}, dense

    def _parts(self, node: Node, live: Tensors, parts: Tensors, numbers: Mapping[str, int]) -> Tensors:
        """A move is run on its inputs' numbers. Any other node leaves the parts where they are."""
        data = [name for name in node.inputs_as(Role.DATA) if is_float(live[name])]
        known = [parts[name] for name in data if name in parts]
        if not node.has(Trait.MOVES):
            return dict.fromkeys(filter(None, node.outputs), known[0]) if known else {}
        if not known and len(data) < 2:
            return {}
        numbered = {
            name: parts.get(name, np.broadcast_to(np.float32(numbers[name]), live[name].shape))
            for name in data
        }
        return self.wide_on_other_constants(
            node, {name: live[name] for name in node.inputs if name} | numbered
        )

    def wide(self, node: Node, live: Tensors, steps: Tensors | None = None) -> Tensors:
        if moved := self._moved(node, live):
            return moved
        if node not in self._wide_programs:  # kept, since it holds the packed weights
            self._wide_programs[node] = self._compile(replace(node, pinned=""), live, self._wide)
        return _call(self._wide_programs[node], node, live, steps)

    def wide_on_other_constants(self, node: Node, live: Tensors) -> Tensors:
        return _call(self._compile(replace(node, pinned=""), live, self._wide), node, live, None)

    def narrow(self, node: Node, live: Tensors, steps: Tensors | None = None) -> Tensors:
        return self._moved(node, live) or _call(self._compile(node, live, self._narrow), node, live, steps)

    def narrow_without(self, events: Collection[str], node: Node, live: Tensors) -> Tensors:
        if self._falls_back(node):
            return self.wide(node, live)
        profile = load_builtin(node.pinned) if node.pinned else self._narrow
        arithmetic = self.arithmetic(node, of_result=True)
        if not arithmetic.format.is_narrow:
            arithmetic = self.arithmetic(node)
        spared = _spared(profile, arithmetic, events)
        return _call(self._compile(replace(node, pinned=""), live, spared), node, live, None)

    def _moved(self, node: Node, live: Tensors) -> Tensors | None:
        """Moves give views here, so that a transposed weight is not held twice."""
        if node not in self._moves:
            return None
        arrays: list[Any] = [live[name] if name else None for name in node.inputs]
        try:
            results = arrays[:1] if node.has(Trait.CASTS) else node.operator.exactly(arrays, node.settings)
        except (Error, ValueError, LookupError, TypeError, ArithmeticError):
            return None  # the engine will meet the same fault, and explain it
        named = {name: each for name, each in zip(node.outputs, results, strict=False) if name}
        return named if len(results) >= len(node.outputs) else None

    @process_flags
    def _compile(self, node: Node, live: Tensors, profile: Profile) -> Program:
        graph, constants, inputs = self.graph, {}, {}
        for name in filter(None, node.inputs):
            array, declared = live[name], graph.types[name].dtype
            if name in self.given and name in graph.constant_names and array.dtype == declared:
                constants[name] = array
            else:
                inputs[name] = TensorType(array.dtype if declared is None else declared, array.shape)
        piece = Graph((node,), inputs, tuple(filter(None, node.outputs)), constants)
        if self._fallback and self._falls_back(node):
            return (
                _in_float32(self._fallback, piece) if profile is self._wide else self._fallback.compile(piece)
            )
        return PlannedProgram(piece, profile, EmulatorEngine())  # a replay would keep every node's buffers


def _in_float32(backend: Backend, piece: Graph) -> Program:
    """A fallback runs in the declared types, which in a half model would spoil the wide run too."""

    def is_narrow(dtype: np.dtype | None) -> bool:
        return format_of(dtype) in (FP16, BF16)

    def widen(tensors: Mapping[str, np.ndarray]) -> Tensors:
        return {name: x.astype(np.float32) if is_narrow(x.dtype) else x for name, x in tensors.items()}

    inputs = {
        name: replace(type, dtype=np.dtype(np.float32)) if is_narrow(type.dtype) else type
        for name, type in piece.inputs.items()
    }
    program = backend.compile(replace(piece, inputs=inputs, constants=widen(piece.constants)))
    return lambda feeds: program(widen(feeds))


@process_flags
def _call(program: Program, node: Node, live: Tensors, steps: Tensors | None) -> Tensors:
    feeds = {name: live[name] for name in node.inputs if name}
    if steps is None or not isinstance(program, PlannedProgram):
        return program(feeds)

    def keep(node: Node, name: str, array: np.ndarray) -> None:
        if name not in node.outputs:
            steps[name.removeprefix(f"{node.name}/")] = array

    return program(feeds, keep)
