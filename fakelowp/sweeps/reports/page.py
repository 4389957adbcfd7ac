"""One HTML page on a folder of results."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from math import log1p
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from fakelowp.comparison.report import ULP_BINS
from fakelowp.dumps.writing import SUMMARY
from fakelowp.pages import render
from fakelowp.strategies.sizes import SIZE_CLASSES
from fakelowp.strategies.values import EXHAUSTIVE, REGIMES
from fakelowp.sweeps.records import FIXED, PASS, STATUSES, Night, Tally
from fakelowp.sweeps.reports import wording
from fakelowp.sweeps.store import Store
from fakelowp.sweeps.summary import Failure, Summary

_NIGHTS_SHOWN = 60


class Bar(NamedTuple):
    label: str
    examples: int
    height: float  # from 0 to 1


class PastNight(NamedTuple):
    number: int
    night: Night
    total: Tally
    statuses: Mapping[str, int]

    @property
    def causes(self) -> int:
        return sum(self.statuses.values())


def to_html(summary: Summary, store: Store, page: Path) -> str:
    """Links to dumps are relative to `page`, so the folder can be moved or served."""

    def link(failure: Failure) -> str:
        assert failure.dump
        relative = Path(os.path.relpath(failure.dump / SUMMARY, page.absolute().parent))
        return quote(os.fsencode(relative.as_posix()))

    operators: dict[str, Tally] = {}
    for (_, operator), tally in summary.cells.items():
        operators[operator] = operators.get(operator, Tally()) + tally
    anchors = {
        (failure.cause.pair, operator): place
        for place, failure in reversed(list(enumerate(summary.failures)))
        for operator in (*failure.cause.found_in, failure.cause.example.operator)
        if failure.cause.status != FIXED
    }
    return render(
        "sweep.html",
        summary=summary,
        operators=dict(sorted(operators.items(), key=_worst_first)),
        anchors=anchors,
        histograms={pair: _bars(total.errors, ULP_BINS) for pair, total in summary.pairs.items()},
        regimes=(*REGIMES, EXHAUSTIVE),
        sizes=tuple(SIZE_CLASSES),
        history=_history(store),
        statuses=STATUSES,
        link=link,
        bars=_bars,
        wording=wording,
    )


def _worst_first(item: tuple[str, Tally]) -> tuple[Any, ...]:
    operator, tally = item
    return not tally.failed, not tally.count(PASS), operator


def _bars(counts: Mapping[str, int], labels: Iterable[str]) -> list[Bar]:
    """Heights are logarithmic, since one bad example among a million matters."""
    tallest = log1p(max(counts.values(), default=0)) or 1
    return [Bar(label, counts.get(label, 0), log1p(counts.get(label, 0)) / tallest) for label in labels]


def _history(store: Store) -> list[PastNight]:
    with store.transaction(write=False):
        return [
            PastNight(
                number,
                night,
                sum(store.tallies(number).values(), Tally()),
                Counter(row.cause.status for row in store.causes(number) if row.stage != "lead"),
            )
            for number, night in list(store.nights().items())[-_NIGHTS_SHOWN:]
        ]
