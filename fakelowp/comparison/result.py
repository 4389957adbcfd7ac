"""Two sets of named tensors, compared."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fakelowp.comparison import report
from fakelowp.comparison.criteria import Criterion
from fakelowp.comparison.judgement import Judgement
from fakelowp.comparison.tensor import Source, TensorComparison
from fakelowp.float_flags import default_flags
from fakelowp.printing import one_line

_TENSORS_IN_DETAIL = 4
# The figures that say what agreement has shown.
COVERAGE = ("undecided", "margin_abs", "margin_rel")


@dataclass(frozen=True, eq=False)
class Comparison:
    """True if the two sides agree. `str()` is the report.

    The largest errors are infinite where only one side has a NaN or an infinity, or shapes differ.
    """

    criterion: Criterion
    tensors: Mapping[str, TensorComparison]
    problems: Mapping[str, str] = field(default_factory=dict)  # such as that only one side has a tensor

    @classmethod
    def of(
        cls,
        actual: Mapping[str, np.ndarray],
        expected: Mapping[str, np.ndarray],
        criterion: Criterion,
        sources: tuple[Source, Source] = (Source(), Source()),
        intervals: Mapping[str, Judgement] | None = None,
    ) -> "Comparison":
        tensors = {
            name: TensorComparison(actual[name], array, criterion, sources, (intervals or {}).get(name))
            for name, array in expected.items()
            if name in actual
        }
        missing = {name: "it is missing" for name in expected if name not in actual}
        surplus = {name: "it was not expected" for name in actual if name not in expected}
        return cls(criterion, tensors, missing | surplus)

    @property
    def ok(self) -> bool:
        return not self.problems and all(tensor.ok for tensor in self.tensors.values())

    def __bool__(self) -> bool:
        return self.ok

    @property
    def size(self) -> int:
        return sum(tensor.expected.size for tensor in self.tensors.values())

    @property
    def mismatches(self) -> int:
        """How many elements fail the criterion."""
        return sum(
            int(tensor.failed.sum()) if tensor.comparable else tensor.expected.size
            for tensor in self.tensors.values()
            if not tensor.ok
        )

    @property
    def max_ulp(self) -> float:
        largest = self._largest("ulps")
        return int(largest) if math.isfinite(largest) else largest

    @property
    def max_abs(self) -> float:
        return self._largest("absolute")

    @property
    def max_rel(self) -> float:
        return self._largest("relative")

    def _largest(self, figure: str) -> float:
        if self.problems or not all(tensor.comparable for tensor in self.tensors.values()):
            return math.inf
        return max(
            (float(getattr(each, figure).max(initial=0)) for each in self.tensors.values()), default=0.0
        )

    @property
    def undecided(self) -> int:
        """How many elements lie within the bound, yet are not shown to be right."""
        return sum(tensor.undecided for tensor in self.tensors.values())

    @property
    def margin_abs(self) -> float:
        """The largest error that would have passed."""
        return max((tensor.margins[0] for tensor in self.tensors.values() if tensor.comparable), default=0.0)

    @property
    def margin_rel(self) -> float:
        return max((tensor.margins[1] for tensor in self.tensors.values() if tensor.comparable), default=0.0)

    @property
    def is_vacuous(self) -> bool:
        """Whether there was no number to judge."""
        return all(tensor.is_vacuous for tensor in self.tensors.values())

    @property
    def assurance(self) -> str:
        """What agreement has shown."""
        if self.is_vacuous:
            return f"No number was judged, since the outputs are {'all NaN' if self.size else 'empty'}."
        return report.assurance(self.undecided, self.size, self.margin_abs, self.margin_rel)

    @property
    def ulp_histogram(self) -> dict[str, int]:
        counts = np.zeros(len(report.ULP_BINS), np.int64)
        for tensor in self.tensors.values():
            if tensor.comparable:
                counts += report.ulp_counts(tensor)
        return dict(zip(report.ULP_BINS, counts.tolist(), strict=True))

    @property
    def headline(self) -> str:
        if self.ok:
            return f"all {self.size:,} elements agree"
        failures = self._failures()
        more = f", and {len(failures) - 1:,} more tensors fail" if len(failures) > 1 else ""
        return next(iter(failures.values())) + more

    @default_flags
    def _failures(self) -> dict[str, str]:
        failed = {name: report.headline(tensor) for name, tensor in self.tensors.items() if not tensor.ok}
        return {name: _label(name) + text for name, text in {**self.problems, **failed}.items()}

    def largest_differences(self) -> list[str]:
        """One line for each tensor."""
        return [
            f"{_label(name)}largest difference {tensor.absolute.max(initial=0):.4g} absolute, "
            f"{tensor.relative.max(initial=0):.4g} relative, "
            f"{report.count_text(tensor.ulps.max(initial=0))} {report.unit(tensor)}"
            + (
                "; it is NaN throughout, which shows little"
                if tensor.actual.size and tensor.is_vacuous
                else ""
            )
            for name, tensor in self.tensors.items()
            if tensor.comparable
        ]

    @default_flags
    def __str__(self) -> str:
        if self.ok:
            return "\n".join(
                [f"{self.headline} under {self.criterion}", *self.largest_differences(), self.assurance]
            )
        lines = []
        for position, (name, text) in enumerate(self._failures().items()):
            lines.append(text)
            if name in self.tensors and position < _TENSORS_IN_DETAIL:
                lines += [f"  {line}" for line in report.details(self.tensors[name])]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Comparison under {self.criterion}: {self.headline}>"

    def to_json(self) -> dict[str, Any]:
        figures = ("size", "mismatches", "max_ulp", "max_abs", "max_rel", *COVERAGE, "ulp_histogram")
        outputs = {
            name: {"ok": tensor.ok, "ulp_format": str(tensor.format) if tensor.format else None}
            | {figure: getattr(Comparison(self.criterion, {name: tensor}), figure) for figure in figures[:-1]}
            | ({} if tensor.ok or tensor.problem else {"worst": int(tensor.worst[0])})
            for name, tensor in self.tensors.items()
        }
        return {figure: getattr(self, figure) for figure in figures} | {"outputs": outputs}


def _label(name: str) -> str:
    return f"{one_line(name)}: " if name else ""
