"""How a learnt operator fared on cases that played no part in learning it."""

from dataclasses import dataclass, field
from math import floor
from typing import Any

import numpy as np

from fakelowp.strategies import REGIMES


@dataclass
class MatchRate:
    """`doubts` say what could not be modelled, and `remarks` what else a reader should know."""

    results: int = 0
    matched: int = 0
    sizes: list[str] = field(default_factory=list)
    missed_regimes: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def count(self, wrong: np.ndarray, regime: str, *shapes: tuple[int, ...]) -> None:
        self.results += wrong.size
        self.matched += wrong.size - int(wrong.sum())
        if wrong.any():
            self.missed_regimes.add(regime)
        size = " by ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
        if size not in self.sizes:
            self.sizes.append(size)

    @property
    def status(self) -> str:
        if self.doubts or self.matched < self.results:
            return "not modelled"
        return "exact" if self.results else "not run"

    @property
    def rate(self) -> str:
        """Rounded down, so that 100% means all."""
        if self.matched == self.results:
            return "100%" if self.results else "-"
        return f"{floor(self.matched * 10**4 / self.results) / 100:.2f}%"

    @property
    def notes(self) -> list[str]:
        regimes = sorted(self.missed_regimes)
        where = "every regime" if self.missed_regimes >= set(REGIMES) else f"the regimes {', '.join(regimes)}"
        return [*self.doubts, *([f"results differ in {where}"] if regimes else []), *self.remarks]

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "results": self.results,
            "matched": self.matched,
            "match_rate": self.matched / self.results if self.results else None,
            "sizes": self.sizes,
            "notes": self.notes,
        }
