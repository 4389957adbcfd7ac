"""Runs one sample wide and under the profile side by side, and tries each node alone on the way."""

import math
from dataclasses import dataclass, field

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph import Node, Tensors
from fakelowp.scanning.events import Diagnosis, Event
from fakelowp.scanning.findings import NodeFigures
from fakelowp.scanning.measures import Span, is_float, plain, relative_error, worst_error
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.trial import Trial


@dataclass(frozen=True)
class Suspect:
    node: Node
    position: int
    event: Event | None  # None for a node that only rounds
    own_error: float
    inherited_error: float
    overflowed: bool  # whether it reached the format's limit when the whole model followed the profile


@dataclass
class Survey:
    true_outputs: Tensors = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    nodes: list[NodeFigures] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def survey(stepper: Stepper, feeds: Tensors) -> Survey:
    graph, result = stepper.graph, Survey()
    wide, narrow = stepper.start(feeds), stepper.start_narrow(feeds)
    errors: dict[str, float] = {}
    stopped = False
    for position, node in enumerate(graph.nodes):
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
            format = stepper.arithmetic(node, of_result=True).format
            inherited = max(errors.get(name, 0.0) for name in node.inputs)
            own, reached = trial.error, _reaches([*steps.values(), *got.values()], format.largest)
            result.suspects.append(Suspect(node, position, Diagnosis(trial).event(), own, inherited, reached))
            error_here = max(errors[name] for name in true)
            span = Span.around(map(Span.of, true.values()))
            result.nodes.append(NodeFigures(node.name, node.op, format.is_narrow, error_here, own, span))
        stepper.advance(node, wide, true)
        stepper.advance(node, narrow, got)
    result.true_outputs = {name: wide[name] for name in graph.outputs}
    for name, array in result.true_outputs.items():
        result.errors[name] = math.inf if stopped else worst_error(narrow, wide, [name])
        if is_float(array) and not np.isfinite(plain(array)).all():
            result.notes.append(
                f"The output {name!r} holds NaN or inf even in fp32; those elements are not judged."
            )
    return result


def _reaches(arrays: list[np.ndarray], limit: float) -> bool:
    return any((np.abs(plain(array)) >= limit).any() for array in arrays if is_float(array))
