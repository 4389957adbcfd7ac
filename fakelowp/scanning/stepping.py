"""Runs a graph one node at a time, each under the profile or in fp32 as the caller chooses."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from operator import is_
from typing import Any

import numpy as np

from fakelowp.backends.builtin import Emulator
from fakelowp.backends.protocol import Backend, Program
from fakelowp.emulator.engine import EmulatorEngine
from fakelowp.errors import Error
from fakelowp.float_flags import process_flags
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.nodes import nested
from fakelowp.graph.partition import boundary, partition
from fakelowp.graph.precision import cast_rule, with_extremes_clamped
from fakelowp.graph.program import PlannedProgram
from fakelowp.operators.quantised.records import Unquantised
from fakelowp.profiles import Arithmetic, Profile, load_builtin
from fakelowp.profiles.formats import FP32, Format, format_of
from fakelowp.records import Role, Trait
from fakelowp.scanning.codes import as_codes
from fakelowp.scanning.measures import is_float, plain
from fakelowp.scanning.pieces import WideProgram, in_float32, moved, spared, widened

PROGRESS = logging.getLogger("fakelowp.progress")
QUANTISING = Trait.QUANTISES | Trait.DEQUANTISES
REMOVABLE = ("overflow", "underflow", "stall")  # the events that a node can be run without


# A loop that runs this much longer than in fp32 has lost its way, and would slow every experiment.
_TRIPS_FACTOR, _SPARE_TRIPS = 4, 256

# Runs a subgraph on these feeds, and gives its outputs.
Region = Callable[["Stepper", Tensors], Tensors]
# Gives a node's outputs from the tensors that are alive.
Visit = Callable[["Stepper", Node, Tensors], Tensors]


@dataclass
class _Compiled:
    """One node's program, which holds for as long as it meets the very same constants."""

    constants: list[np.ndarray]
    program: Program
    results: Tensors | None = None  # if they follow from the constants alone


@dataclass
class _Outer:
    """What a subgraph is told of its inputs, and what all of a model's subgraphs share."""

    given: set[str]
    constants: set[str]
    codes: set[str]
    trips: Counter[Node]  # the most of each loop in the true run
    limited: set[Node]  # the loops whose trips are known by now


class Stepper:
    """Each method takes the tensors that are alive and gives the node's outputs.

    With `steps`, it also stores there the named steps inside the node. `title` heads lines of progress.
    The wide run leaves quantisation out, so its codes are unrounded floats.
    """

    def __init__(
        self,
        graph: Graph,
        profile: Profile,
        fallback: Backend | None,
        title: str,
        outer: _Outer | None = None,
    ) -> None:
        self.graph, self.profile, self._fallback, self._title = graph, profile, fallback, title
        self._mixed = cast_rule(graph, profile) == "declared"
        self._narrow = replace(profile, rewrites=()).with_knobs(cast=cast_rule(graph, profile))
        self._wide = widened(profile)
        self._compiled: dict[Hashable, _Compiled] = {}
        self.dtypes = {name: type.dtype for name, type in graph.types.items() if type.dtype is not None}
        supports = Emulator(profile).supports
        self._foreign = {node: [node] for node in graph.nodes if not supports(node, graph)}
        self.nodes = [*self._joined()]
        last = {name: node for node in self.nodes for name in (*node.inputs, *node.outputs) if name}
        self._dying: dict[Node, list[str]] = {node: [] for node in self.nodes}
        for name in last.keys() - set(graph.outputs):
            self._dying[last[name]].append(name)
        # Feeds and constants, also once they are reshaped: their first rounding is still to come.
        self._outer = outer = outer or _Outer({*graph.inputs}, set(), set(), Counter(), set())
        self.given, self.constants = outer.given | {*graph.constants}, outer.constants | {*graph.constants}
        self._codes = set(outer.codes)  # what comes of a quantiser, until it is a real number again
        self._inner: dict[tuple[Graph, bool], Stepper] = {}
        self._moves: set[Node] = set()
        for node in self.nodes:
            self._classify(node)

    def _joined(self) -> Iterator[Node]:
        """A result of unknown type may be a sequence, which cannot leave the fallback.

        Then the fallback's nodes go together as they do in `run`, and the first stands for them.
        """

        def is_opaque(nodes: Collection[Node]) -> bool:
            return any(x and x not in self.dtypes for each in nodes if not each.domain for x in each.outputs)

        if not is_opaque(self._foreign):
            yield from self.graph.nodes
            return
        for part in partition(self.graph.nodes, lambda node: node not in self._foreign):
            if part.taken or not is_opaque(part.nodes):
                yield from part.nodes
            else:
                inputs, outputs = map(tuple, boundary(part.nodes, self.graph.uses))
                yield (joined := replace(part.nodes[0], inputs=inputs, outputs=outputs, domain="joined"))
                self._foreign[joined] = [*part.nodes]

    def _classify(self, node: Node) -> None:
        """Notes whether its results are constants, codes or still unrounded, and whether it only moves."""
        inputs, outputs = set(node.inputs) - {""}, set(node.outputs) - {""}
        if inputs and inputs <= self.constants and node.is_pure:
            self.constants |= outputs
        if node.has(QUANTISING) or node.subgraphs or inputs & self._codes:
            self._codes |= {name for name in outputs if name not in self.dtypes or not self._is_real(name)}
        if node in self._foreign or not node.has(Trait.MOVES | Trait.CASTS):
            return
        graph = self.graph
        floats = [name for name in node.inputs if name and self._format(name)]
        given = [name for name in floats if name in self.given]
        if node.has(Trait.CASTS):
            target = self._format(node.outputs[0])
            passes = node.inputs[0] in given and bool(target and (target.is_narrow or not self._mixed))
        else:
            constant = outputs <= self.constants
            passes = given == floats and (constant or not floats or node.has(Trait.RESHAPES))
        if passes and not any(name in graph.outputs and self._format(name) for name in node.outputs):
            self.given.update(node.outputs)
            self._moves.add(node)
        elif node.has(Trait.MOVES) and floats and not given:
            self._moves.add(node)

    def _format(self, name: str) -> Format | None:
        return format_of(self.dtypes[name]) if name in self.dtypes else FP32

    def _is_real(self, name: str) -> bool:
        return bool(self._format(name)) and (name not in self.dtypes or self.dtypes[name].itemsize > 1)

    def _is_unrounded(self, name: str, array: np.ndarray) -> bool:
        return name in self._codes and array.dtype.char in "fd" and not self._is_real(name)

    def with_codes_rounded(self, node: Node, live: Tensors) -> Tensors:
        """The node's inputs."""
        return {
            name: as_codes(live[name], self.dtypes[name])
            if self._is_unrounded(name, live[name])
            else live[name]
            for name in filter(None, node.inputs)
        }

    def _narrow_input(self, node: Node) -> Format | None:
        return next((each for name in node.inputs if (each := self._format(name)) and each.is_narrow), None)

    def computes(self, node: Node) -> bool:
        """Whether the profile can make any difference to the node."""
        if node in self._foreign:
            return bool(self._narrow_input(node))
        return node not in self._moves and not node.is_custom and not node.subgraphs

    def opens(self, node: Node) -> bool:
        """Whether its subgraphs are stepped through."""
        return bool(node.operator.control) and node not in self._foreign

    def arithmetic(self, node: Node, live: Tensors) -> tuple[Arithmetic, Arithmetic]:
        """That in which it reads, and that of its result. They differ for a Cast alone."""
        if node in self._foreign:
            return (self._narrow.arithmetic(declared=self._narrow_input(node)),) * 2
        live = self.with_codes_rounded(node, live)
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
            PROGRESS.info("%s: %s, node %d of %d", self._title, task, position, len(self.nodes))
            yield node

    def advance(self, node: Node, live: Tensors, outputs: Tensors) -> None:
        live.update(outputs)
        for name in self._dying[node]:
            del live[name]

    def run(self, live: Tensors, visit: Visit) -> Tensors:
        for node in self.walk("running"):
            self.advance(node, live, visit(self, node, live))
        return live

    def enter(self, node: Node, live: Tensors, run: Region) -> Tensors:
        """Follows a node's control flow, and leaves each trip through a subgraph to `run`."""
        engine, trips, outer = EmulatorEngine(), count(1), self._outer

        def region(subgraph: Graph, *values: Any) -> list[Any]:
            trip, most = next(trips), outer.trips[node]
            if node not in outer.limited:
                outer.trips[node] = max(most, trip)
            elif trip > _TRIPS_FACTOR * most + _SPARE_TRIPS:
                raise Error(f"{node} goes on past {trip - 1:,} trips, where fp32 ends after {most:,}")
            feeds = dict(zip(subgraph.inputs, map(engine.array, values), strict=True))
            outputs = run(self._inside(node, subgraph, trip == 1), feeds)
            return [engine.load(outputs[name], constant=False) for name in subgraph.outputs]

        regions = {name: partial(region, subgraph) for name, subgraph in node.subgraphs.items()}
        inputs = [engine.load(live[name], constant=False) if name else None for name in node.inputs]
        assert node.operator.control
        results = node.operator.control(regions, engine, *inputs, **node.settings)
        return {name: engine.array(each) for name, each in zip(node.outputs, results, strict=False) if name}

    def _inside(self, node: Node, subgraph: Graph, is_first_trip: bool) -> "Stepper":
        """What a loop carries is its own doing after the first trip."""
        if (key := (subgraph, is_first_trip)) not in self._inner:
            sources = dict(zip([*subgraph.inputs][::-1], node.inputs[::-1], strict=False))
            own = [*subgraph.inputs][: len(subgraph.inputs) - node.captures]
            carried = () if is_first_trip else own[: len(own) - node.settings.get("num_scan_inputs", 0)]
            outer = replace(
                self._outer,
                given={name for name in sources if sources[name] in self.given and name not in carried},
                constants={name for name in sources if sources[name] in self.constants and name not in own},
                codes=set(sources),
            )
            self._inner[key] = Stepper(
                subgraph, self._narrow, self._fallback, f"{self._title}, in {node}", outer
            )
        return self._inner[key]

    def limit_loops(self) -> None:
        """From now on, a loop may not run much longer than it has so far."""
        self._outer.limited.update(nested(self.graph.nodes))

    def wide(self, node: Node, live: Tensors, steps: Tensors | None = None) -> Tensors:
        if self.opens(node):
            return self.enter(node, live, lambda inner, feeds: inner.run(inner.start(feeds), Stepper.wide))
        arrays = {name: live[name] for name in node.inputs if name}
        if node in self._foreign:
            arrays = self.with_codes_rounded(node, live)
        elif any(self._is_unrounded(name, arrays[name]) for name in node.inputs_as(Role.DATA)):
            if node.has(Trait.CASTS) and node.made_dtype != np.dtype(bool):
                return {node.outputs[0]: arrays[node.inputs[0]]}
            arrays |= {name: plain(arrays[name]) for name in node.inputs_as(Role.DATA)}
        compiled = self._compiled_for(node, arrays, self._wide)
        if compiled.results and steps is None:
            return compiled.results
        results = _call(compiled.program, node, arrays, steps)
        if self.constants.issuperset(results):  # so that their readers keep them packed
            compiled.results = compiled.results or results
        return compiled.results or results

    def narrow(self, node: Node, live: Tensors, steps: Tensors | None = None) -> Tensors:
        if self.opens(node):
            return self.enter(node, live, Stepper.run_narrow)
        arrays = self.with_codes_rounded(node, live)
        results = _call(self._compiled_for(node, arrays, self._narrow).program, node, arrays, steps)
        # What follows a fallback's own operator has types that only a run can tell.
        self.dtypes.update({name: x.dtype for name, x in results.items() if name not in self.dtypes})
        return results

    def run_narrow(self, feeds: Tensors) -> Tensors:
        return self.run(self.start_narrow(feeds), Stepper.narrow)

    def narrow_without(self, events: Collection[str], node: Node, live: Tensors) -> Tensors:
        if node in self._foreign:
            return self.wide(node, live)
        reads, writes = self.arithmetic(node, live)
        profile = load_builtin(node.pinned) if node.pinned else self._narrow
        profile = spared(profile, writes if writes.format.is_narrow else reads, events)
        return _call(self._compiled_for(node, live, profile).program, node, live, None)

    def _compiled_for(self, node: Node, arrays: Tensors, profile: Profile) -> _Compiled:
        constants = [array for name, array in arrays.items() if name in self.constants]
        kinds = ((x.dtype, node in self._foreign and x.shape) for x in arrays.values())
        compiled = self._compiled.get(key := (node, profile.name, *kinds))
        if not compiled or not all(map(is_, compiled.constants, constants)):
            compiled = self._compiled[key] = _Compiled(constants, self._compile(node, arrays, profile))
        return compiled

    @process_flags
    def _compile(self, node: Node, arrays: Tensors, profile: Profile) -> Program:
        graph, constants, inputs = self.graph, {}, {}
        for name, array in arrays.items():
            declared = self.dtypes.get(name, array.dtype)
            if self._is_unrounded(name, array) or (is_float(array) and not format_of(declared)):
                declared = array.dtype
            if name in self.constants and array.dtype == declared:
                constants[name] = array
            else:
                inputs[name] = TensorType(declared, array.shape)
        is_wide, own = profile is self._wide, node if profile is self._narrow else replace(node, pinned="")
        if is_wide and node.has(QUANTISING):
            source = graph.producers.get(node.inputs[0])
            activates = node.has(Trait.DEQUANTISES) or bool(source and source.has(Trait.SUMS | Trait.ADDS))
            own = Unquantised(**vars(own), activates=activates)
        nodes, outputs = tuple(self._foreign.get(node, [own])), tuple(filter(None, node.outputs))
        piece = Graph(nodes, inputs, outputs, constants, opset=graph.opset)
        if self._fallback and node in self._foreign:
            return in_float32(self._fallback, piece) if is_wide else self._fallback.compile(piece)
        program = (
            WideProgram(piece, profile) if is_wide else PlannedProgram(piece, profile, EmulatorEngine(False))
        )
        return (lambda feeds: moved(node, feeds) or program(feeds)) if node in self._moves else program


@process_flags
def _call(program: Program, node: Node, feeds: Tensors, steps: Tensors | None) -> Tensors:
    if steps is None or not isinstance(program, PlannedProgram):
        return program(feeds)
    steps.clear()
    counts = Counter[str]()

    def keep(node: Node, name: str, array: np.ndarray) -> None:
        """A step is known by its last name, and numbered, since a body may take it several times."""
        if name not in node.outputs:
            counts[step := name.rpartition("/")[2].partition("#")[0]] += 1
            steps[f"{step}#{counts[step]}"] = array

    return program(feeds, keep)
