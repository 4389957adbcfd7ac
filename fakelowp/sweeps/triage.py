"""Sorts failures by cause."""

from collections.abc import Iterable
from dataclasses import replace

from fakelowp.checking import Verdict
from fakelowp.sweeps.records import FIXED, FLAKY, NEW, STATUSES, STILL_FAILING, Cause, summed
from fakelowp.sweeps.symptoms import LARGE_ERROR, LAST_BITS, NOT_FINITE, WRONG_SHAPE

CRASH, GROSS_ERROR, NAN_POLICY, _ = SEVERITIES = ("crash", "gross error", "NaN policy", LAST_BITS)


def same_cause(first: Cause, second: Cause) -> bool:
    same_place = (first.pair, first.culprit) == (second.pair, second.culprit)
    return same_place and not set(first.signs).isdisjoint(second.signs)


def joined(first: Cause, second: Cause) -> Cause:
    """One cause with the better example of the two, in whichever order they come."""
    best, other = sorted((first, second), key=_merit)
    shared = [sign for sign in best.signs if sign in other.signs]
    statuses = {first.status, second.status}
    # What was found again is not fixed, although its old example passes now.
    if statuses == {NEW, FIXED}:
        status = STILL_FAILING
    else:
        status = next(status for status in (FLAKY, STILL_FAILING, NEW, FIXED) if status in statuses)
    return replace(
        best,
        signs=list(dict.fromkeys(shared + best.signs + other.signs)),
        found_in=summed(first.found_in, second.found_in),
        first_night=min(first.first_night, second.first_night),
        status=status,
    )


def _merit(cause: Cause) -> tuple[object, ...]:
    size = cause.example.nodes, cause.example.elements
    # Of equals, the oldest stays, so that a link to its dump lasts.
    return cause.status == FIXED, not cause.shrunk, size, cause.first_night, cause.example


def grouped(causes: Iterable[Cause]) -> list[Cause]:
    groups: list[Cause] = []
    for cause in sorted(causes, key=_merit):
        related = [group for group in groups if same_cause(group, cause)]
        groups = [group for group in groups if not same_cause(group, cause)]
        for group in related:
            cause = joined(cause, group)
        groups.append(cause)
    return sorted(groups, key=lambda cause: (cause.pair, cause.culprit, cause.signs))


def severity(cause: Cause) -> str:
    """That of its gravest symptom."""
    if cause.verdict != Verdict.WRONG_ANSWER:
        return CRASH
    symptoms = {*cause.signs, cause.symptom}
    if symptoms & {WRONG_SHAPE, LARGE_ERROR}:
        return GROSS_ERROR
    return NAN_POLICY if NOT_FINITE in symptoms else LAST_BITS


def faults(causes: Iterable[Cause]) -> list[list[Cause]]:
    """Joins the causes that one fault would give in several operators or on several kinds of values.

    The gravest fault comes first, and within one, the cause with the best example.
    """
    found: list[list[Cause]] = []
    for cause in causes:
        related = [group for group in found if any(_one_fault(cause, each) for each in group)]
        found = [group for group in found if group not in related]
        found.append(sorted([cause, *(each for group in related for each in group)], key=_rank))
    return sorted(found, key=lambda group: (*_rank(group[0])[:3], group[0].pair, group[0].culprit))


def _rank(cause: Cause) -> tuple[object, ...]:
    gravity = SEVERITIES.index(severity(cause))
    return cause.status == FIXED, gravity, STATUSES.index(cause.status), _merit(cause)


def _one_fault(first: Cause, second: Cause) -> bool:
    if (first.pair, first.status, first.known) != (second.pair, second.status, second.known):
        return False
    shares_a_sign = not set(first.signs).isdisjoint(second.signs)
    if Verdict.WRONG_ANSWER not in (first.verdict, second.verdict):
        # A signal or a time-out alone does not tell one fault from another.
        return shares_a_sign and first.verdict not in (Verdict.CRASH, Verdict.HANG)
    if first.is_explained or second.is_explained:
        return shares_a_sign
    # Logic that is wrong on ordinary values is also wrong on special ones.
    is_gross = LARGE_ERROR in (*first.signs, *second.signs)
    return is_gross and (first.culprit, first.verdict) == (second.culprit, second.verdict)
