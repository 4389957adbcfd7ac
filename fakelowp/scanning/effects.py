"""Tells harmful events from harmless ones, by letting their nodes alone spoil the wide run."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fakelowp.errors import Error
from fakelowp.graph import Tensors
from fakelowp.scanning.events import Diagnosis
from fakelowp.scanning.findings import Finding
from fakelowp.scanning.measures import worst_error
from fakelowp.scanning.stepping import Stepper
from fakelowp.scanning.survey import Survey, Suspect
from fakelowp.scanning.trial import Trial

_SEVERE = 0.1  # an own error that earns a node a run of its own; milder ones are tried in groups
_SWAMPED = 0.5  # an inherited error past which a node no longer sees its true inputs
_NOISIEST = 8  # how many nodes to try when no event accounts for the outputs' error


class _Measured(NamedTuple):
    suspect: Suspect
    effect: float
    together: int
    harmful: bool


class _Experiments:
    """Each experiment starts at or after the one before, so the wide run up to there is shared."""

    def __init__(self, stepper: Stepper, feeds: Tensors, true_outputs: Tensors) -> None:
        self._stepper, self._true_outputs = stepper, true_outputs
        self._live, self._position = stepper.start(feeds), 0

    def _advance_to(self, position: int) -> None:
        for node in self._stepper.graph.nodes[self._position : position]:
            self._stepper.advance(node, self._live, self._stepper.wide(node, self._live))
        self._position = position

    def effect(self, group: Sequence[Suspect]) -> float:
        self._advance_to(group[0].position)
        stepper, live, spoilt = self._stepper, dict(self._live), {suspect.node for suspect in group}
        try:
            for node in stepper.graph.nodes[self._position :]:
                outputs = Trial(stepper, node, live).damaged() if node in spoilt else stepper.wide(node, live)
                stepper.advance(node, live, outputs)
        except Error:  # the same nodes ran on true values, so it is the damage that stopped them
            return math.inf
        return worst_error(live, self._true_outputs, stepper.graph.outputs)

    def bisect(self, group: Sequence[Suspect], tolerance: float) -> Iterator[_Measured]:
        """Splits the group until each part is harmless or is one node."""
        effect = self.effect(group) if group else 0.0
        if effect <= tolerance or len(group) == 1:
            yield from (_Measured(suspect, effect, len(group), effect > tolerance) for suspect in group)
        else:
            yield from self.bisect(group[: len(group) // 2], tolerance)
            yield from self.bisect(group[len(group) // 2 :], tolerance)

    def each_alone(self, suspects: Sequence[Suspect], tolerance: float) -> Iterator[_Measured]:
        for suspect in sorted(suspects, key=lambda each: each.position):
            self._advance_to(suspect.position)
            if not suspect.event:
                trial = Trial(self._stepper, suspect.node, self._live)
                suspect = replace(suspect, event=Diagnosis(trial).cause_of_error())
            yield from self.bisect([suspect], tolerance)


def find_causes(
    stepper: Stepper, feeds: Tensors, survey: Survey, tolerance: float, sample: int
) -> list[Finding]:
    """The findings of one sample. One is harmful exactly when the outputs are past the tolerance."""
    experiments = partial(_Experiments, stepper, feeds, survey.true_outputs)
    is_broken = max(survey.errors.values(), default=0.0) > tolerance
    harm = tolerance if is_broken else math.inf
    severe = [each for each in survey.suspects if each.event and each.own_error >= _SEVERE]
    mild = [each for each in survey.suspects if each.event and each.own_error < _SEVERE]
    measured = [*experiments().each_alone(severe, harm), *experiments().bisect(mild, harm)]
    if is_broken and not any(each.harmful for each in measured):
        measured = _with_shared_blame(measured, severe, survey, experiments, tolerance)
    first = min((each.suspect.position for each in measured if each.harmful), default=math.inf)
    findings = (_finding(each, each.suspect.position > first, sample) for each in measured)
    return [finding for finding in findings if finding]


def _with_shared_blame(
    measured: list[_Measured],
    severe: list[Suspect],
    survey: Survey,
    experiments: Callable[[], _Experiments],
    tolerance: float,
) -> list[_Measured]:
    """No event does harm alone. Either the severe ones do together, or plain rounding does."""
    if len(severe) > 1 and (effect := experiments().effect(severe)) > tolerance:
        return [*(_Measured(each, effect, len(severe), True) for each in severe), *measured[len(severe) :]]
    # What a mild event does is known to be small, so here those nodes count for their rounding.
    quiet = [replace(each, event=None) for each in survey.suspects if each.own_error < _SEVERE]
    noisiest = sorted(quiet or severe, key=lambda each: -each.own_error)[:_NOISIEST]
    tried = sorted(experiments().each_alone(noisiest, tolerance), key=lambda each: -each.effect)
    blamed = [each for each in tried if each.harmful] or [each._replace(harmful=True) for each in tried[:1]]
    return [*blamed, *measured]


def _finding(measured: _Measured, follows_harm: bool, sample: int) -> Finding | None:
    suspect, event = measured.suspect, measured.suspect.event
    if not event or (event.minor and not measured.harmful):
        return None
    happened = suspect.overflowed if event.kind == "overflow" else suspect.inherited_error < _SWAMPED
    return Finding(
        node=suspect.node.name,
        op=suspect.node.op,
        module=suspect.node.module,
        step=event.step,
        event=event.kind,
        magnitude=event.magnitude,
        detail=event.detail,
        own_error=suspect.own_error,
        inherited_error=suspect.inherited_error,
        effect=measured.effect,
        together=measured.together,
        harmful=measured.harmful,
        hidden=measured.harmful and follows_harm and not happened,
        sample=sample,
    )
