"""Phrases that the reports share."""

from collections import Counter
from pathlib import Path

from fakelowp.checking import Verdict
from fakelowp.dumps import describe_case, read_dump, replay_command
from fakelowp.errors import Error
from fakelowp.sweeps.records import STATUSES, Tally
from fakelowp.sweeps.summary import Failure, Summary

VERDICTS = [str(verdict) for verdict in Verdict]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def verdict_counts(tally: Tally) -> str:
    return ", ".join(f"{tally.count(verdict):,} {verdict}" for verdict in VERDICTS if tally.count(verdict))


def title(failure: Failure) -> str:
    more = f" and {len(failure.culprits) - 4} more" * (len(failure.culprits) > 4)
    return f"{', '.join(failure.culprits[:4])}{more}: {', '.join(failure.cause.labels)}"


def extent(failure: Failure) -> str:
    found_in = failure.cause.found_in
    if not found_in:
        return f"replayed from night {failure.cause.first_night}"
    if len(found_in) > 4:
        return f"failed {counted(sum(found_in.values()), 'example')} of {len(found_in)} operators"
    return "failed " + ", ".join(f"{counted(count, 'example')} of {name}" for name, count in found_in.items())


def description(failure: Failure) -> list[str]:
    cause = failure.cause
    case, replay = _from_dump(failure.dump)
    lines = [
        cause.example.headline,
        *case,
        cause.explanation,
        cause.known and f"Known: {cause.known}",
        replay,
    ]
    return list(filter(None, lines))


def _from_dump(folder: Path | None) -> tuple[list[str], str]:
    """The case, and how to replay it."""
    if not folder:
        return [], "There is no dump: max_disk left no room for it, or it was deleted."
    try:
        dump = read_dump(folder)
    except Error as error:
        return [], f"It cannot be replayed: {error}"
    return describe_case(dump), replay_command(dump, folder)


def conclusion(summary: Summary) -> str:
    statuses = Counter(failure.cause.status for failure in summary.failures)
    parts = [f"{statuses[status]} {status}" for status in STATUSES if statuses[status]]
    if known := sum(bool(failure.cause.known) for failure in summary.failures):
        parts[-1] += f"; {known} of them known"
    causes = f"Causes of failure: {', '.join(parts)}." if parts else "No failures."
    if missed := {operator for (_, operator), tally in summary.cells.items() if not tally.examples}:
        causes += f" Not reached in the time: {counted(len(missed), 'operator')}."
    total = summary.total
    return f"{counted(total.examples, 'example')}: {verdict_counts(total) or 'none ran'}. {causes}"
