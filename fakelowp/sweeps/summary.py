"""Results as the reports show them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from fakelowp.sweeps.records import (
    FIXED,
    INCONCLUSIVE,
    PASS,
    UNSUPPORTED,
    Cause,
    Night,
    Tally,
    summed,
)
from fakelowp.sweeps.shelf import Shelf
from fakelowp.sweeps.store import Store
from fakelowp.sweeps.triage import faults, grouped, severity


@dataclass(frozen=True)
class Failure:
    cause: Cause
    dump: Path | None
    culprits: Sequence[str]  # the cause's own, and those of the others that are the same fault

    @classmethod
    def of(cls, causes: Sequence[Cause], dump: Path | None) -> "Failure":
        """The first of the causes stands for them all."""
        signs = list(dict.fromkeys(sign for cause in causes for sign in cause.signs))
        if causes[0].is_explained:  # the setting that explains the most
            signs.sort(key=lambda sign: -sum(sign in cause.signs for cause in causes))
        found_in = reduce(summed, (cause.found_in for cause in causes))
        culprits = list(dict.fromkeys(cause.culprit for cause in causes))
        return cls(replace(causes[0], signs=signs, found_in=found_in), dump, culprits)

    @property
    def is_alarm(self) -> bool:
        return self.cause.status != FIXED and not self.cause.known

    def to_json(self) -> dict[str, Any]:
        cause, example = self.cause, self.cause.example
        return {
            "op": example.operator,
            "dump": self.dump,
            "backends": cause.pair,
            "culprit": cause.culprit,
            "culprits": self.culprits,
            "severity": severity(cause),
            "verdict": cause.verdict,
            "cause": cause.signs,
            "status": cause.status,
            "known": bool(cause.known),
            "examples": sum(cause.found_in.values()),
            "found_in": cause.found_in,
            "seed": example.seed,
            "index": example.index,
            "headline": example.headline,
            "explanation": cause.explanation,
        }


@dataclass(frozen=True)
class Summary:
    number: int
    night: Night
    cells: Mapping[tuple[str, str], Tally]  # by pair and operator
    failures: Sequence[Failure]  # fixed ones too
    resumed: int = 0
    named: Collection[tuple[str, str]] = ()  # the cells that the user asked for by name

    @property
    def pairs(self) -> dict[str, Tally]:
        totals: dict[str, Tally] = {}
        for (pair, _), tally in self.cells.items():
            totals[pair] = totals.get(pair, Tally()) + tally
        return totals

    @property
    def total(self) -> Tally:
        return sum(self.cells.values(), Tally())

    @property
    def alarms(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.is_alarm]

    @property
    def refused(self) -> list[tuple[str, str]]:
        """The named cells of which every example was unsupported, if the sweep would otherwise pass."""
        if self.alarms:
            return []
        return [
            cell
            for cell, tally in self.cells.items()
            if cell in self.named and tally.verdicts.keys() == {UNSUPPORTED}
        ]

    @property
    def futility(self) -> str:
        """Why some pair of backends was not tested at all, or some named operator; empty if each was."""
        for pair, tally in self.pairs.items():
            if not tally.examples:
                return f"the time ran out before any example ran on {pair}"
            if tally.is_futile:
                if tally.count(INCONCLUSIVE):
                    return f"no example on {pair} was conclusive: the bound is too wide to mean anything"
                if tally.count(PASS):
                    return f"only examples with empty outputs ran on {pair}"
                return f"no example ran on {pair}: {tally.refusal}"
        if self.refused:
            pair, first = self.refused[0]
            names = ", ".join(operator for its_pair, operator in self.refused if its_pair == pair)
            return f"no example of {names} ran on {pair}: {self.cells[pair, first].refusal}"
        return ""

    def to_json(self) -> dict[str, Any]:
        total = self.total
        return {
            "examples": total.examples,
            "resumed": self.resumed,
            "failures": [each.to_json() for each in self.failures if each.cause.status != FIXED],
            "fixed": [each.to_json() for each in self.failures if each.cause.status == FIXED],
            "seed": self.night.seed,
            "night": self.number,
            "verdicts": total.verdicts,
            "operators": [
                {"op": operator, "backends": pair, "examples": tally.examples, **asdict(tally)}
                for (pair, operator), tally in self.cells.items()
            ],
            **({"error": self.futility} if self.futility else {}),
        }


def summarise_night(store: Store, number: int, resumed: int, named: Collection[tuple[str, str]]) -> Summary:
    with store.transaction(write=False):
        failures = _failures(store, [row.cause for row in store.causes(number)])
        return Summary(number, store.nights()[number], store.tallies(number), failures, resumed, named)


def summarise_folder(store: Store) -> Summary | None:
    """The newest result of each operator on each pair, and every failure that stands."""
    with store.transaction(write=False):
        nights = store.nights()
        cells: dict[tuple[str, str], Tally] = {}
        shown = {}
        for number in nights:
            for cell, tally in store.tallies(number).items():
                if tally.examples or cell not in cells:
                    cells[cell], shown[cell] = tally, number
        current = set(shown.values())
        causes = [
            row.cause
            for row in store.causes()
            if row.stage == "open"
            or (row.night in current and (row.stage == "lead" or row.cause.status == FIXED))
        ]
    if not nights:
        return None
    return Summary(
        max(nights), nights[max(nights)], dict(sorted(cells.items())), _failures(store, grouped(causes))
    )


def _failures(store: Store, causes: Sequence[Cause]) -> list[Failure]:
    shelf = Shelf(store)
    return [Failure.of(group, shelf.path(group[0])) for group in faults(causes)]
