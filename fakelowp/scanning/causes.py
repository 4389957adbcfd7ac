"""Finds what puts one sample's outputs past the tolerance: events, single nodes, or many nodes together."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fakelowp.scanning.effects import Errors, Experiments
from fakelowp.scanning.events import Event
from fakelowp.scanning.result import Finding
from fakelowp.scanning.stepping import REMOVABLE
from fakelowp.scanning.survey import Survey, Suspect
from fakelowp.scanning.trial import RESULT

_SEVERE = 0.1  # an own error that earns a node a run of its own; milder ones are tried in groups
_SWAMPED = 0.5  # an inherited error past which a node no longer sees its true inputs
_FEW = 3  # the most nodes that are named as one joint cause
_MAX_JOINT_TRIALS = 16
# Each trial runs the rest of the model. Past this many severe events, only a few of each cause get their own.
_TRIED_ALONE = 24


@dataclass(frozen=True)
class _Measured:
    errors: Errors
    together: int
    harmful: bool


class Causes:
    """Some finding is harmful exactly when an output is past the tolerance."""

    def __init__(
        self, experiments: Experiments, survey: Survey, tolerance: float, alike: Mapping[str, str]
    ) -> None:
        self._experiments, self._survey, self._tolerance, self._alike = experiments, survey, tolerance, alike
        self._broken = [name for name, error in survey.errors.items() if error > tolerance]
        self._measured: dict[Suspect, _Measured] = {}
        self._events = {each: each.event for each in survey.suspects.values() if each.event}

    def findings(self) -> list[Finding]:
        severe = [each for each in self._events if each.own_error >= _SEVERE]
        causes = defaultdict(list)
        for each in severe:
            causes[self._alike[each.node.name], self._events[each].kind].append(each)
        alone = set(severe if len(severe) <= _TRIED_ALONE else ())
        for group in causes.values():
            by_error = sorted(group, key=lambda each: each.own_error)
            alone |= {*group[:2], group[-1], by_error[0], by_error[-1]}
        for suspect in filter(alone.__contains__, severe):
            self._bisect([suspect])
        for group in causes.values():
            verdicts = {self._measured[each].harmful for each in group if each in alone}
            self._bisect([each for each in group if each not in alone], verdicts)
        self._bisect([each for each in self._events if each.own_error < _SEVERE])
        spread = self._explain([name for name in self._broken if not self._is_explained(name)])
        first = min((each.position for each in self._harmful()), default=math.inf)
        listed = [
            each for each, result in self._measured.items() if result.harmful or not self._events[each].minor
        ]
        return [*(self._finding(each, each.position > first) for each in listed), *spread]

    def _harms(self, errors: Errors, outputs: Collection[str]) -> bool:
        return any(errors[name] > self._tolerance for name in outputs)

    def _harmful(self) -> list[Suspect]:
        return [each for each, result in self._measured.items() if result.harmful]

    def _others(self) -> list[Suspect]:
        harmful = set(self._harmful())
        return [each for each in self._survey.suspects.values() if each not in harmful]

    def _bisect(self, group: Sequence[Suspect], verdicts: Collection[bool] = ()) -> None:
        """Splits the group until each part is harmless or is one node, in a limited number of trials.

        `verdicts` are those on other nodes of the same cause. If all were harmful, it is not split.
        """
        stack, depth, found = [(group, self._experiments.errors(group))], len(group).bit_length(), 0
        # A small group is split to the end. A large one has enough splits to reach a few nodes, worst first.
        splits = 0 if verdicts == {True} else len(group) if len(group) <= _TRIED_ALONE else depth + 1
        while stack:
            part, errors = stack.pop()
            if not self._harms(errors, self._broken):
                self._measured |= dict.fromkeys(part, _Measured(errors, len(part), False))
            elif len(part) > 1 and splits:
                stack, splits = stack + self._halves(part, self._broken), splits - 1
            elif len(part) == 1 or True in verdicts or (verdicts and found):
                self._blame(part, errors)
                found += 1
                splits += depth * (found <= _FEW and verdicts != {True})
            else:
                self._measured |= dict.fromkeys(part, _Measured(errors, len(part), False))
                self._survey.notes.append("Some events that are listed as harmless do harm together.")

    def _halves(
        self, group: Sequence[Suspect], outputs: Sequence[str]
    ) -> list[tuple[Sequence[Suspect], Errors]]:
        """With their errors; the worse comes last."""
        halves = [half for half in (group[: len(group) // 2], group[len(group) // 2 :]) if half]
        results = [(half, self._experiments.errors(half)) for half in halves]
        return sorted(results, key=lambda each: max(each[1][name] for name in outputs))

    def _blame(self, group: Sequence[Suspect], errors: Errors) -> None:
        candidates = [self._experiments.diagnosis(each).candidates() for each in group]
        kind = self._event_behind(group, candidates[0], errors).kind
        for suspect, events in zip(group, candidates, strict=True):
            self._measured[suspect] = _Measured(errors, len(group), True)
            self._events[suspect] = min(events, key=lambda each: (each.kind != kind, each.kind in REMOVABLE))

    def _event_behind(self, group: Sequence[Suspect], candidates: list[Event], errors: Errors) -> Event:
        """The nodes do harm. An event in them is the cause only if the harm goes when the event does."""
        tried: dict[str, Errors] = {}
        harmed = [name for name in self._broken if errors[name] > self._tolerance]

        def mends(left: Errors) -> bool:
            return any(left[name] <= self._tolerance or left[name] < errors[name] / 2 for name in harmed)

        involved = []
        for event in (each for each in candidates if each.kind in REMOVABLE):
            if event.kind not in tried:
                tried[event.kind] = self._experiments.errors(group, [event.kind])
            if mends(tried[event.kind]):
                return event
            if not all(math.isclose(tried[event.kind][name], errors[name], rel_tol=0.05) for name in harmed):
                involved.append(event)
        # One event may stand behind another, as when a sum that stalls would otherwise overflow.
        if involved and mends(self._experiments.errors(group, REMOVABLE)):
            return involved[0]
        return next(each for each in candidates if each.kind not in REMOVABLE)

    def _largest_effect(self, name: str, suspects: Collection[Suspect]) -> float:
        return max((self._measured[each].errors[name] for each in suspects), default=0.0)

    def _is_explained(self, name: str) -> bool:
        """Whether an event other than rounding accounts for most of this output's error."""
        total = self._survey.errors[name]
        effect = self._largest_effect(
            name, [each for each in self._harmful() if self._events[each].kind != "rounding"]
        )
        return effect > self._tolerance and effect >= (total if total == math.inf else min(total, 1) / 2)

    def _unexplained(self, outputs: Sequence[str]) -> list[str]:
        """The outputs whose harm would stay without the harmful nodes, or is not their doing."""
        left = self._experiments.errors(self._others() if outputs else [])
        effects = {name: self._largest_effect(name, self._harmful()) for name in outputs}
        return [
            name
            for name, effect in effects.items()
            if left[name] > self._tolerance
            or effect <= self._tolerance
            or effect < self._survey.errors[name] == math.inf
        ]

    def _explain(self, outputs: Sequence[str]) -> list[Finding]:
        """Looks for a node that only rounds, then for a few events together. Else the error is spread."""
        if not (outputs := self._unexplained(outputs)):
            return []
        has_many = sum(each.own_error >= _SEVERE for each in self._others()) > _TRIED_ALONE
        if not (has_many and self._shared_event(outputs)) and (
            self._search(outputs) or self._blame_jointly(outputs)
        ):
            if not (remaining := self._unexplained(outputs)):
                return []
            outputs = remaining
        # Rounding that is one share of a spread error is no cause, even if it is past the tolerance.
        for suspect in self._harmful():
            errors = self._measured[suspect].errors
            harmed = [name for name in self._broken if errors[name] > self._tolerance]
            stands_out = suspect.event and any(
                errors[name] >= min(self._survey.errors[name], 1) / 2 for name in harmed
            )
            if self._events[suspect].kind == "rounding" and set(harmed) <= set(outputs) and not stands_out:
                del self._measured[suspect]
        return [self._spread(outputs)]

    def _search(self, outputs: Sequence[str]) -> bool:
        """Halves the other nodes, and follows the worse half first, in a limited number of trials."""
        stack: list[Sequence[Suspect]] = [self._others()]
        splits, found = len(stack[0]).bit_length() + 8, False
        while stack and (splits := splits - 1) >= 0:
            for half, errors in self._halves(stack.pop(), outputs):
                if self._harms(errors, outputs) and len(half) == 1:
                    self._blame(half, errors)
                    found = True
                elif self._harms(errors, outputs):
                    stack.append(half)
        return found

    def _blame_jointly(self, outputs: Sequence[str]) -> bool:
        severe = [each for each in self._others() if each.event and each.own_error >= _SEVERE]
        if not 1 < len(severe) <= _MAX_JOINT_TRIALS or not self._harms(
            self._experiments.errors(severe), outputs
        ):
            return False
        needed = [
            suspect
            for suspect in severe
            if not self._harms(
                self._experiments.errors([each for each in severe if each is not suspect]), outputs
            )
        ]
        if len(needed) > _FEW or not self._harms(errors := self._experiments.errors(needed), outputs):
            return False
        kinds = {self._events[each].kind for each in needed}.intersection(REMOVABLE)
        if kinds and self._harms(self._experiments.errors(needed, kinds), outputs):
            return False
        self._measured |= dict.fromkeys(needed, _Measured(errors, len(needed), True))
        return True

    def _shared_event(self, outputs: Sequence[str]) -> str | None:
        """The commonest event of the other nodes, if their harm goes with it."""
        others = self._others()
        kinds = Counter(each.event.kind for each in others if each.event and each.event.kind in REMOVABLE)
        mends = (
            kind
            for kind, _ in kinds.most_common(1)
            if not self._harms(self._experiments.errors(others, [kind]), outputs)
        )
        return next(mends, None)

    def _spread(self, outputs: Sequence[str]) -> Finding:
        """A finding about the whole model, which names no node."""
        survey, others = self._survey, self._others()
        effect = max(survey.errors[name] for name in outputs)
        count = sum(each.own_error > 0 for each in others)
        kind = self._shared_event(outputs) or "rounding"
        detail = f"the error is spread over {count:,} nodes, and no one of them is the cause"
        if origin := next((survey.lost_at[name] for name in outputs if name in survey.lost_at), None):
            kind, detail = "nan", f"{detail}; it becomes NaN or inf at {origin}"
        own = max((each.own_error for each in others), default=0.0)
        return Finding("", "", "", RESULT, kind, 0.0, detail, own, 0.0, effect, count, True, False, 0)

    def _finding(self, suspect: Suspect, follows_harm: bool) -> Finding:
        measured, event = self._measured[suspect], self._events[suspect]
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
            effect=max(measured.errors.values()),
            together=measured.together,
            harmful=measured.harmful,
            hidden=measured.harmful and follows_harm and not happened,
            sample=0,
            first_alike=self._alike[suspect.node.name],
        )
