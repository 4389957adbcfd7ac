"""Runs one sample wide and under the profile side by side, and tries each node alone on the way."""

import math
from dataclasses import dataclass, field

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph import Node, Tensors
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
    position: int
    event: Event | None  # None for a node that only rounds
    own_error: float
    inherited_error: float
    overflowed: bool  # whether it reached the format's limit when the whole model followed the profile


@dataclass
class Survey:
    errors: dict[str, float] = field(default_factory=dict)  # of the outputs, by the metric
    relative_error: float = math.inf  # the worst of theirs, whatever the metric
    suspects: list[Suspect] = field(default_factory=list)
    nodes: list[NodeFigures] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lost_at: dict[str, Node] = field(default_factory=dict)  # where the profile made a tensor's NaN or inf
    nan_at: dict[str, Node] = field(default_factory=dict)  # where a NaN that fp32 has too came in


def survey(stepper: Stepper, feeds: Tensors, truth: Truth) -> Survey:
    graph, result = stepper.graph, Survey()
    wide, narrow = stepper.start(feeds), stepper.start_narrow(feeds)
    errors: dict[str, float] = {}
    stopped = False
    for position, node in enumerate(stepper.walk("trying each node")):
        trial = Trial(stepper, node, wide) if stepper.computes(node) else None
        true = trial.true if trial else stepper.wide(node, wide)
        steps: Tensors = {}
        try:
            got = stepper.narrow(node, narrow, steps)
        except Unsupported:
            raise
        except Error as error:  # as when a NaN has become an index
            result.notes.append(f"Under the profile the model stops: {error}")
            got, stopped = true, True
        if not stepper.given.issuperset(true):
            errors |= {name: relative_error(got[name], true[name]) for name in true}
        if trial and any(map(is_float, [*true.values(), *trial.inputs.values()])):
            format, event = trial.arithmetic.format, Diagnosis(trial).event()
            inherited = max(errors.get(name, 0.0) for name in node.inputs)
            own, reached = trial.error, _reaches([*steps.values(), *got.values()], format.largest)
            result.suspects.append(Suspect(node, position, event, own, inherited, reached))
            error_here = max(errors[name] for name in true)
            span = Span.around(map(Span.of, true.values()))
            result.nodes.append(
                NodeFigures(
                    node.name, node.op, format.is_narrow, error_here, own, span, _peak(trial, wide, event)
                )
            )
        for name, array in true.items():
            if is_float(array) and not graph.constant_names.issuperset(true):
                if _is_lost(got[name], array):
                    result.lost_at[name] = _origin(node, result.lost_at)
                if np.isnan(plain(array)).any():
                    result.nan_at[name] = _origin(node, result.nan_at)
        stepper.advance(node, wide, true)
        stepper.advance(node, narrow, got)
    result.errors = dict.fromkeys(graph.outputs, math.inf) if stopped else truth.errors(narrow)
    if not stopped:
        result.relative_error = max(truth.relative_error(name, narrow[name]) for name in graph.outputs)
    return result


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
        peaks += [peak] * (name not in trial.stepper.graph.constant_names or peak > arithmetic.format.largest)
    if event and event.kind == "overflow" and event.magnitude < ceiling:  # a partial sum is no step
        peaks.append(event.magnitude)
    return max(peaks)


def _is_lost(got: np.ndarray, true: np.ndarray) -> bool:
    got, true = plain(got), plain(true)
    return got.shape == true.shape and bool((~np.isfinite(got) & (got != true) & ~np.isnan(true)).any())


def _origin(node: Node, origins: dict[str, Node]) -> Node:
    return next((origins[name] for name in node.inputs if name in origins), node)


def _reaches(arrays: list[np.ndarray], limit: float) -> bool:
    return any((np.abs(plain(array)) >= limit).any() for array in arrays if is_float(array))
