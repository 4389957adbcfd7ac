"""What came of comparing two backends on one case."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

from fakelowp.backends import Backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.comparison import Comparison, Criterion
from fakelowp.comparison.result import COVERAGE
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.plan import assumed_operators, describe_assumed
from fakelowp.graph.precision import cast_taken, describe_cast
from fakelowp.printing import one_line, visible
from fakelowp.profiles import Profile

_STDERR_LINES = 15
_LINES_OF_FIGURES = 24


class Verdict(StrEnum):
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"
    WRONG_ANSWER = "wrong answer"
    COMPILE_FAILURE = "failed to compile"
    RUN_FAILURE = "failed to run"
    CRASH = "crashed"
    HANG = "hung"


@dataclass(frozen=True, eq=False)
class Result:
    """The gradient of an input `x` is `x.grad` among the outputs."""

    graph: Graph
    feeds: Tensors
    backend: Backend
    against: Backend
    criterion: Criterion
    output_gradients: Tensors | None = None
    verdict: Verdict = Verdict.PASS
    actual: Tensors | None = None
    expected: Tensors | None = None
    comparison: Comparison | None = None  # None unless both sides ran
    placement: Mapping[str, str] = field(default_factory=dict)  # the backend that ran each node
    blames_against: bool = False  # whether the verdict is about `against`
    message: str = ""
    stderr: str = ""
    remedy: str = ""  # for what is unsupported, in a model
    first_node: str = ""  # where a model's two runs part
    notes: tuple[str, ...] = ()
    by_node: Comparison | None = None  # of every node's outputs, if a pass rests on that

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def failed(self) -> bool:
        """Whether there is something to dump. What is inconclusive or unsupported is neither."""
        return self.verdict not in (Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.UNSUPPORTED)

    @property
    def evidence(self) -> Comparison | None:
        """The comparison that says how much was undecided, and what could have slipped by."""
        return self.comparison if self.by_node is None else self.by_node

    @property
    def cast(self) -> str | None:
        return cast_taken(self.graph, abilities_of(self.backend).profile) or cast_taken(
            self.graph, abilities_of(self.against).profile
        )

    @property
    def assumed(self) -> tuple[str, ...]:
        """The operators that took part, and whose arithmetic a side's profile only assumes."""
        return tuple(sorted({name for names, _ in self._assumed_by_profile for name in names}))

    @cached_property
    def _assumed_by_profile(self) -> list[tuple[tuple[str, ...], Profile | None]]:
        profiles = {
            str(each): each for side in (self.backend, self.against) if (each := abilities_of(side).profile)
        }
        return [(names, each) for each in profiles.values() if (names := assumed_operators(self.graph, each))]

    @property
    def headline(self) -> str:
        detail = self.message.partition("\n")[0] or (
            "" if self.comparison is None else self.comparison.headline
        )
        return one_line(f"{self._title}: {detail}")

    @property
    def _title(self) -> str:
        blamed, other = (self.against, self.backend) if self.blames_against else (self.backend, self.against)
        if self.comparison is None:
            return f"{self.verdict.capitalize()} ({blamed.name})"
        return f"{self.verdict.capitalize()} ({blamed.name} against {other.name}, criterion {self.criterion})"

    def report(self, case: Sequence[str] = ()) -> str:
        lines = [f"{self._title}{f': {self.message}' if self.message else ''}", *map(one_line, self.notes)]
        lines += case
        if self.cast:
            lines.append(describe_cast(self.cast))
        if len(counts := Counter(self.placement.values())) > 1:
            lines.append("Nodes: " + ", ".join(f"{count} on {name}" for name, count in counts.items()))
        if self.comparison is not None and self.failed:
            lines.append(str(self.comparison))
        elif self.comparison is not None:
            figures = self.comparison.largest_differences()
            hidden = len(figures) - _LINES_OF_FIGURES
            lines += [*figures[:_LINES_OF_FIGURES], *[f"and {hidden} more outputs"] * (hidden > 0)]
        if self.ok and self.evidence is not None:
            lines.append(self.evidence.assurance)
        if self.comparison is not None:
            lines += [one_line(describe_assumed(*each)) for each in self._assumed_by_profile]
        if self.stderr.strip():
            tail = self.stderr.rstrip().splitlines()[-_STDERR_LINES:]
            lines += ["The end of its standard error:", *(f"  {line}" for line in tail)]
        return visible("\n".join(lines))

    def __repr__(self) -> str:
        return f"<Result: {self.headline}>"

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "verdict": self.verdict.value,
            "headline": self.headline,
            "backend": self.backend.name,
            "against": self.against.name,
            "criterion": str(self.criterion),
            "first_node": self.first_node or None,
            "notes": self.notes,
            "cast": self.cast,
            "assumed": self.assumed,
            **(self.comparison.to_json() if self.comparison is not None else {}),
            **{name: getattr(self.by_node, name) for name in COVERAGE if self.by_node is not None},
            "placement": self.placement,
            "stderr": self.stderr,
        }
