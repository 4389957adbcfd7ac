"""Runs a graph one node at a time, each under the profile or in fp32 as the caller chooses."""

import logging
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import Any

import numpy as np

from fakelowp.backends.builtin import Emulator
from fakelowp.backends.protocol import Backend, Program
from fakelowp.emulator.engine import EmulatorEngine
from fakelowp.errors import Error
from fakelowp.float_flags import process_flags
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.partition import boundary, partition
from fakelowp.graph.precision import cast_rule, with_extremes_clamped
from fakelowp.graph.program import PlannedProgram
from fakelowp.profiles import Arithmetic, Profile, load_builtin
from fakelowp.profiles.formats import BF16, FP16, FP32, Format, format_of
from fakelowp.records import OPERATORS, Role, Trait
from fakelowp.scanning.measures import is_float

PROGRESS = logging.getLogger("fakelowp.progress")
REMOVABLE = ("overflow", "underflow", "stall")  # the events that a node can be run without


def widened(profile: Profile) -> Profile:
    """The same recipes, and so the same steps, in plain fp32. Any other knob, now or to come, is off."""
    kept = {"padding", "maximum", *(operator.recipe for operator in OPERATORS.all.values())}

    def recipes(knobs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in knobs.items() if name in kept}

    operators = {name: recipes(knobs) for name, knobs in profile.operators.items()}
    everywhere = {**recipes(profile.everywhere), "format": FP32, "cast": "all"}
    return Profile("wide", knobs=recipes(profile.knobs), operators=operators, everywhere=everywhere)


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


@dataclass
class _Compiled:
    """One node's program, which holds for as long as it meets the very same constants."""

    constants: list[np.ndarray]
    program: Program
    results: Tensors | None = None  # if they follow from the constants alone


class Stepper:
    """Each method takes the tensors that are alive and gives the node's outputs.

    With `steps`, it also stores there the named steps inside the node. `title` heads lines of progress.
    """

    def __init__(self, graph: Graph, profile: Profile, fallback: Backend | None, title: str = "") -> None:
        self.graph, self.profile, self._fallback, self._title = graph, profile, fallback, title
        self._mixed = cast_rule(graph, profile) == "declared"
        self._narrow = replace(profile, rewrites=()).with_knobs(cast=cast_rule(graph, profile))
        self._wide = widened(profile)
        self._compiled: dict[Hashable, _Compiled] = {}
        self._dtypes = {name: type.dtype for name, type in graph.types.items() if type.dtype is not None}
        supports = Emulator(profile).supports
        self._foreign = {node: (node,) for node in graph.nodes if not supports(node, graph)}
        self.nodes = [*self._joined()]
        last = {name: node for node in self.nodes for name in (*node.inputs, *node.outputs) if name}
        self._dying: dict[Node, list[str]] = {node: [] for node in self.nodes}
        for name in last.keys() - set(graph.outputs):
            self._dying[last[name]].append(name)
        # Feeds and constants, also once they are reshaped: their first rounding is still to come.
        self.given = {*graph.inputs, *graph.constants}
        self._moves: set[Node] = set()
        for node in self.nodes:
            self._sort(node)

    def _joined(self) -> Iterator[Node]:
        """A result of unknown type may be a sequence, which cannot leave the fallback.

        Then the fallback's nodes go together as they do in `run`, and the first stands for them.
        """

        def is_opaque(nodes: Collection[Node]) -> bool:
            return any(x and x not in self._dtypes for each in nodes if not each.domain for x in each.outputs)

        if not is_opaque(self._foreign):
            yield from self.graph.nodes
            return
        for part in partition(self.graph.nodes, lambda node: node not in self._foreign):
            if part.taken or not is_opaque(part.nodes):
                yield from part.nodes
            else:
                inputs, outputs = map(tuple, boundary(part.nodes, self.graph.uses))
                yield (joined := replace(part.nodes[0], inputs=inputs, outputs=outputs, domain="joined"))
                self._foreign[joined] = part.nodes

    def _sort(self, node: Node) -> None:
        if node in self._foreign or not node.has(Trait.MOVES | Trait.CASTS):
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
        return format_of(self._dtypes[name]) if name in self._dtypes else FP32

    def _narrow_input(self, node: Node) -> Format | None:
        return next((each for name in node.inputs if (each := self._format(name)) and each.is_narrow), None)

    def computes(self, node: Node) -> bool:
        """Whether the profile can make any difference to the node."""
        if node in self._foreign:
            return bool(self._narrow_input(node))
        return node not in self._moves and not node.is_custom

    def arithmetic(self, node: Node, live: Tensors) -> tuple[Arithmetic, Arithmetic]:
        """That in which it reads, and that of its result. They differ for a Cast alone."""
        if node in self._foreign:
            return (self._narrow.arithmetic(declared=self._narrow_input(node)),) * 2
        program: Any = self._compiled_for(node, live, self._narrow).program
        plan = program.plan_for(tuple((live[name].dtype, live[name].shape) for name in program.graph.inputs))
        (step,) = plan.steps
        target = step.outputs[0].format if node.has(Trait.CASTS) else None
        return step.arithmetic, plan.arithmetic_of(node, target) if target else step.arithmetic

    def start(self, feeds: Tensors) -> Tensors:
        return {**self.graph.constants, **feeds}

    def start_narrow(self, feeds: Tensors) -> Tensors:
        if self._mixed:
            return self.start(feeds)
        general = self._narrow.arithmetic()
        return {name: with_extremes_clamped(x, general) for name, x in self.graph.constants.items()} | feeds

    def walk(self, task: str, start: int = 0, stop: int | None = None) -> Iterator[Node]:
        for position, node in enumerate(self.nodes[start:stop], start + 1):
            if self._title:
                PROGRESS.info("%s: %s, node %d of %d", self._title, task, position, len(self.nodes))
            yield node

    def advance(self, node: Node, live: Tensors, outputs: Tensors) -> None:
        live.update(outputs)
        for name in self._dying[node]:
            del live[name]

    def run_wide(self, feeds: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs; and for those that were joined from several tensors, the part of each value."""
        live, parts = self.start(feeds), Tensors()
        numbers = {name: number for number, name in enumerate(self.graph.types, 1)}
        for node in self.walk("running in fp32"):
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
        return self.wide(node, {name: live[name] for name in node.inputs if name} | numbered)

    def wide(self, node: Node, live: Tensors, steps: Tensors | None = None) -> Tensors:
        compiled = self._compiled_for(node, live, self._wide)
        if compiled.results and steps is None:
            return compiled.results
        results = _call(compiled.program, node, live, steps)
        if self.graph.constant_names.issuperset(results):  # so that their readers keep them packed
            compiled.results = compiled.results or results
        return compiled.results or results

    def narrow(self, node: Node, live: Tensors, steps: Tensors | None = None) -> Tensors:
        results = _call(self._compiled_for(node, live, self._narrow).program, node, live, steps)
        # What follows a fallback's own operator has types that only a run can tell.
        self._dtypes.update({name: x.dtype for name, x in results.items() if name not in self._dtypes})
        return results

    def narrow_without(self, events: Collection[str], node: Node, live: Tensors) -> Tensors:
        if node in self._foreign:
            return self.wide(node, live)
        reads, writes = self.arithmetic(node, live)
        profile = load_builtin(node.pinned) if node.pinned else self._narrow
        spared = _spared(profile, writes if writes.format.is_narrow else reads, events)
        return _call(self._compiled_for(node, live, spared).program, node, live, None)

    def _compiled_for(self, node: Node, live: Tensors, profile: Profile) -> _Compiled:
        arrays = {name: live[name] for name in node.inputs if name}
        constants = [array for name, array in arrays.items() if name in self.graph.constant_names]
        kinds = ((x.dtype, node in self._foreign and x.shape) for x in arrays.values())
        compiled = self._compiled.get(key := (node, profile.name, *kinds))
        if not compiled or not all(map(is_, compiled.constants, constants)):
            compiled = self._compiled[key] = _Compiled(constants, self._compile(node, arrays, profile))
        return compiled

    @process_flags
    def _compile(self, node: Node, arrays: Tensors, profile: Profile) -> Program:
        graph, constants, inputs = self.graph, {}, {}
        for name, array in arrays.items():
            declared = self._dtypes.get(name, array.dtype)
            if name in graph.constant_names and array.dtype == declared:
                constants[name] = array
            else:
                inputs[name] = TensorType(declared, array.shape)
        nodes = self._foreign.get(node) or (node if profile is self._narrow else replace(node, pinned=""),)
        piece = Graph(nodes, inputs, tuple(filter(None, node.outputs)), constants, opset=graph.opset)
        if self._fallback and node in self._foreign:
            compile = _in_float32 if profile is self._wide else lambda backend, piece: backend.compile(piece)
            return compile(self._fallback, piece)
        # Only the wide run is repeated often enough to be worth a packed copy of every weight.
        keeps = profile is self._wide and bool(inputs)
        program = PlannedProgram(piece, profile, EmulatorEngine(keeps))
        return (lambda feeds: _moved(node, feeds) or program(feeds)) if node in self._moves else program


def _moved(node: Node, live: Mapping[str, np.ndarray]) -> Tensors | None:
    """Moves give views here, so that a transposed weight is not held twice."""
    arrays: Sequence[Any] = [live[name] if name else None for name in node.inputs]
    try:
        results = arrays[:1] if node.has(Trait.CASTS) else node.operator.exactly(arrays, node.settings)
    except (Error, ValueError, LookupError, TypeError, ArithmeticError):
        return None  # the engine will meet the same fault, and explain it
    named = {name: each for name, each in zip(node.outputs, results, strict=False) if name}
    return named if len(results) >= len(node.outputs) else None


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
    try:
        program = backend.compile(replace(piece, inputs=inputs, constants=widen(piece.constants)))
    except Error:  # the operator, or one of its attributes, insists on the narrow type
        return backend.compile(piece)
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
