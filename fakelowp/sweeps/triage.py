"""Sorts failures by cause."""

from collections.abc import Iterable
from dataclasses import replace

from fakelowp.sweeps.records import FIXED, FLAKY, NEW, STILL_FAILING, Cause, summed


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
