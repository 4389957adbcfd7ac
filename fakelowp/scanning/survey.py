"""Runs one sample wide and under the profile side by side, and tries each node alone on the way."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.profiles.formats import FP32
from fakelowp.records import Role, Trait
from fakelowp.scanning.events import Diagnosis, Event
from fakelowp.scanning.measures import Span, is_float, plain, relative_error
from fakelowp.scanning.result import NodeFigures
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.trial import Trial
from fakelowp.scanning.truth import Truth


@dataclass(frozen=True, eq=False)
class Suspect:
    node: Node
    position: int  # in the order in which the nodes first ran
    event: Event | None  # None for a node that only rounds
    own_error: float
    inherited_error: float
    overflowed: bool  # whether it reached the format's limit when the whole model followed the profile

    @property
    def severity(self) -> tuple[bool, float]:
        return bool(self.event and not self.event.minor), self.own_error


@dataclass
class Survey:
    errors: dict[str, float] = field(default_factory=dict)  # of the outputs, by the metric
    relative_error: float = math.inf  # the worst of theirs, whatever the metric
    suspects: dict[Node, Suspect] = field(default_factory=dict)  # in a loop, at the worst trip
    nodes: dict[str, NodeFigures] = field(default_factory=dict)
    tensor_errors: dict[str, float] = field(default_factory=dict)
    ran: set[str] = field(default_factory=set)  # the nodes on the paths that fp32 took
    notes: list[str] = field(default_factory=list)
    lost_at: dict[str, Node] = field(default_factory=dict)  # where the profile made a tensor's NaN or inf
    resized_at: dict[str, Node] = field(default_factory=dict)  # where it changed a tensor's shape
    nan_at: dict[str, Node] = field(default_factory=dict)  # where a NaN that fp32 has too came in


def survey(stepper: Stepper, feeds: Tensors, truth: Truth) -> Survey:
    result, narrow = Survey(), stepper.start_narrow(feeds)
    stops = _side_by_side(stepper, stepper.start(feeds), narrow, result)
    result.notes += [f"Under the profile the model stops: {error}" for error in stops]
    result.errors = dict.fromkeys(truth.outputs, math.inf) if stops else truth.errors(narrow)
    if not stops:
        result.relative_error = max(truth.relative_error(name, narrow[name]) for name in truth.outputs)
    return result


def skipped_nodes(graph: Graph, ran: Collection[str]) -> Iterator[Node]:
    """Those of branches that were not taken, and of loops that made no trip."""
    for node in (each for each in graph.nodes if each.is_built_in):
        for subgraph in node.subgraphs.values():
            yield from (each for each in subgraph.nodes if each.name not in ran)
            yield from skipped_nodes(subgraph, ran)


def _side_by_side(stepper: Stepper, wide: Tensors, narrow: Tensors, result: Survey) -> list[Error]:
    """Advances both runs to the end. Gives what would have stopped the narrow one."""
    stops, errors = [], result.tensor_errors
    trips = defaultdict[Stepper, deque[Tensors]](deque)  # the narrow run's feeds of each subgraph

    def narrow_trip(inner: Stepper, feeds: Tensors) -> Tensors:
        trips[inner].append(feeds)
        return inner.run_narrow(feeds)

    def both_trips(inner: Stepper, feeds: Tensors) -> Tensors:
        """The narrow run may have gone another way. Then this trip starts from the true values."""
        live, other = inner.start(feeds), trips[inner].popleft() if trips[inner] else feeds
        errors.update({name: relative_error(other[name], feeds[name]) for name in feeds.keys() - inner.given})
        _side_by_side(inner, live, inner.start_narrow(other), result)
        return live

    for node in stepper.walk("trying each node"):
        steps, got, opens = Tensors(), None, stepper.opens(node)
        try:
            got = stepper.enter(node, narrow, narrow_trip) if opens else stepper.narrow(node, narrow, steps)
        except Unsupported:
            raise
        except Error as error:  # as when a NaN has become an index
            stops.append(error)
        trial = Trial(stepper, node, wide) if stepper.computes(node) else None
        true = (
            trial.true
            if trial
            else stepper.enter(node, wide, both_trips)
            if opens
            else stepper.wide(node, wide)
        )
        got = got or true
        trips.clear()
        result.ran.add(node.name)
        if not stepper.given.issuperset(true):
            errors |= {name: relative_error(got[name], true[name]) for name in true}
        if trial and any(map(is_float, [*true.values(), *trial.inputs.values()])):
            _record(trial, wide, [*steps.values(), *got.values()], result)
        for name, array in true.items():
            if got[name].shape != array.shape:
                result.resized_at[name] = _origin(node, result.resized_at)
            if is_float(array) and not stepper.constants.issuperset(true):
                if _is_lost(got[name], array):
                    result.lost_at[name] = _origin(node, result.lost_at)
                if np.isnan(plain(array)).any():
                    result.nan_at[name] = _origin(node, result.nan_at)
        stepper.advance(node, wide, true)
        stepper.advance(node, narrow, got)
    return stops


def _record(trial: Trial, wide: Tensors, narrow: list[np.ndarray], result: Survey) -> None:
    """`narrow` has the node's steps and results when the whole model follows the profile."""
    node = trial.node
    format = trial.arithmetic.format
    errors = result.tensor_errors
    event = Diagnosis(trial).event()
    inherited = max((errors.get(name, 0.0) for name in node.inputs), default=0.0)
    reached = bool(trial.codes) or any(
        (np.abs(plain(x)) >= format.largest).any() for x in narrow if is_float(x)
    )
    suspect = Suspect(node, len(result.suspects), event, trial.error, inherited, reached)
    earlier = result.suspects.setdefault(node, suspect)
    if suspect.severity > earlier.severity:
        result.suspects[node] = replace(suspect, position=earlier.position)
    error, span = max(errors[name] for name in trial.true), Span.around(map(Span.of, trial.true.values()))
    is_narrow = format.is_narrow or trial.quantises or bool(trial.arithmetic.unquantised)
    peak = _peak(trial, wide, event)
    figures = NodeFigures(node.name, node.op, is_narrow, error, trial.error, span, peak)
    result.nodes[node.name] = figures.merged(result.nodes.get(node.name, figures))
    if trial.is_activation:
        result.notes.append(
            "Where a sum's quantiser starts at 0, it was taken for a fused Relu, not a saturation."
        )


def _peak(trial: Trial, live: Tensors, event: Event | None) -> float:
    """The largest magnitude that the node must hold. Constants do not vary, so they count only if lost."""
    node, arithmetic = trial.node, trial.arithmetic
    # A mask of float32's lowest becomes the format's lowest, which is safe until something is added to it.
    ceiling = math.inf if node.has(Trait.ADDS) or arithmetic.extreme_constants != "clamp" else FP32.largest

    def largest(array: np.ndarray) -> float:
        sizes = np.abs(plain(array)) if is_float(array) else np.zeros(())
        return float(sizes.max(where=sizes < ceiling, initial=0))

    rounds_steps = arithmetic.for_steps.format.is_narrow or arithmetic.for_sums.format.is_narrow
    peaks = [*map(largest, [*trial.true.values(), *(step.want for step in trial.steps if rounds_steps)])]
    for name in node.inputs_as(*set(Role) - {Role.INDEX}):
        peak = largest(live[name])
        peaks += [peak] * (name not in trial.stepper.constants or peak > arithmetic.format.largest)
    if event and event.kind == "overflow" and event.magnitude < ceiling:  # a partial sum is no step
        peaks.append(event.magnitude)
    return max(peaks)


def _is_lost(got: np.ndarray, true: np.ndarray) -> bool:
    got, true = plain(got), plain(true)
    return got.shape == true.shape and bool((~np.isfinite(got) & (got != true) & ~np.isnan(true)).any())


def _origin(node: Node, origins: dict[str, Node]) -> Node:
    inner = (name for subgraph in node.subgraphs.values() for name in subgraph.outputs)
    return next((origins[name] for name in (*inner, *node.inputs) if name in origins), node)
