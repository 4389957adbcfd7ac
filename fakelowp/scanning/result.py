"""What a scan found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from fakelowp.printing import one_line
from fakelowp.profiles import Profile
from fakelowp.scanning.layers import without_numbers
from fakelowp.scanning.measures import ERROR, Span, describe_error
from fakelowp.scanning.report import render_report


@dataclass(frozen=True)
class Finding:
    """One cause. Errors are relative, as docs/scan.md defines them.

    An error that is spread over many nodes is one finding, whose `node` and `op` are empty.
    """

    node: str
    op: str
    module: str  # the path of the torch module, if it is known
    step: str
    event: str
    magnitude: float  # the true size of what was lost
    detail: str
    own_error: float  # the node's error on exact inputs
    inherited_error: float  # the error that its inputs had under the profile
    effect: float  # the outputs' error if this node alone follows the profile
    together: int  # how many nodes followed the profile when the effect was measured
    harmful: bool
    hidden: bool  # an earlier fault gets there first; this one shows once that is mended
    sample: int
    metric: str = ERROR  # the measure of `effect`
    first_alike: str = ""  # the first node that does the same job, in this layer or an earlier one

    @property
    def cause(self) -> tuple[str, ...]:
        """What it shares with its repeats in other layers."""
        step = "input" if self.step.startswith("input ") else self.step
        return self.event, self.op, step, self.first_alike or self.node

    @property
    def effect_text(self) -> str:
        others = f", together with {self.together - 1:,} more" if self.node and self.together > 1 else ""
        return describe_error(self.effect, self.metric) + others

    @property
    def title(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return (
            f"{self.event} at {self.op} {self.node!r}{module}"
            if self.node
            else f"{self.event} across the model"
        )

    def __str__(self) -> str:
        step = f", step {self.step}" if self.node else ""
        return one_line(f"{self.title}{step}: {self.detail}. Effect on the outputs: {self.effect_text}")


@dataclass(frozen=True)
class FindingGroup:
    """The findings of one cause, worst first. All are harmful, or none is."""

    findings: list[Finding]

    @property
    def places(self) -> str:
        """The commonest modules, or else the nodes' names, with a star for each number."""
        counts = Counter(without_numbers(each.module or each.node) for each in self.findings)
        return ", ".join(name for name, _ in counts.most_common(2)) + " and others" * (len(counts) > 2)

    @property
    def title(self) -> str:
        first, count = self.findings[0], len(self.findings)
        return f"{first.event} at {first.op} in {count:,} places: {self.places}" if count > 1 else first.title

    def __str__(self) -> str:
        worst = str(self.findings[0])
        return f"{one_line(self.title)}. The worst is the {worst}" if len(self.findings) > 1 else worst


@dataclass(frozen=True)
class NodeFigures:
    """The worst over all samples."""

    name: str
    op: str
    narrow: bool
    error: float  # at its outputs, when the whole model follows the profile
    own_error: float
    span: Span | None  # the true magnitudes of its outputs
    peak: float  # the largest true magnitude that it reads, rounds or gives

    def merged(self, other: "NodeFigures") -> "NodeFigures":
        errors = max(self.error, other.error), max(self.own_error, other.own_error)
        span, peak = Span.around([self.span, other.span]), max(self.peak, other.peak)
        return NodeFigures(self.name, self.op, self.narrow, *errors, span, peak)


@dataclass(frozen=True)
class Scan:
    """`findings` has the most harmful first and the harmless last. `errors` has each output's error."""

    model: str
    profile: Profile
    tolerance: float
    samples: int
    errors: dict[str, float]
    findings: list[Finding]
    nodes: list[NodeFigures]
    notes: list[str]
    not_emulated: dict[str, str] = field(default_factory=dict)  # the operator of each such node
    metric: str = ERROR  # the measure of `errors` and `tolerance`
    resized: bool = False  # whether the profile changed an output's shape

    @property
    def groups(self) -> list[FindingGroup]:
        groups: dict[object, FindingGroup] = {}
        for finding in self.findings:
            groups.setdefault((finding.harmful, finding.cause), FindingGroup([])).findings.append(finding)
        return [*groups.values()]

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    @property
    def verdict(self) -> str:
        return "breaks" if self.harmful else "is not fully checked" if self.not_emulated else "holds"

    @property
    def harmful(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.harmful]

    @property
    def harmless(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.harmful]

    @property
    def headline(self) -> str:
        error, tolerance = self.error, describe_error(self.tolerance, self.metric)
        size = describe_error(error, self.metric) + f" in {self.metric}" * (self.metric != ERROR)
        lost = "have other shapes" if self.resized else "hold NaN or inf"
        state = lost if error == float("inf") else f"are off by {size}"
        verdict = f"Under {self.profile} the outputs {state} (tolerance {tolerance})."
        if count := len(self.not_emulated):
            operators = ", ".join(sorted(set(self.not_emulated.values())))
            gap = f"{count:,} node{' was' if count == 1 else 's were'} not emulated ({operators})"
            if error:
                verdict = f"{gap}, so the error may be larger than this. {verdict}"
            else:
                verdict = f"{gap}, so the error under {self.profile} is unknown. No other node adds any."
        if any(not finding.node for finding in self.findings):
            verdict += " The error is spread over many nodes."
        return one_line(
            f"{verdict} Findings: {len(self.harmful):,} harmful, {len(self.harmless):,} harmless."
        )

    def __str__(self) -> str:
        harmful = (str(group) for group in self.groups if group.findings[0].harmful)
        return "\n".join([self.headline, *harmful, *map(one_line, self.notes)])

    def to_json(self) -> dict[str, Any]:
        ranks = {finding: rank for rank, finding in enumerate(self.findings)}
        return {
            "model": self.model,
            "profile": self.profile.name,
            "tolerance": self.tolerance,
            "metric": self.metric,
            "samples": self.samples,
            "errors": self.errors,
            "harmful": len(self.harmful),
            "findings": [asdict(finding) for finding in self.findings],
            "groups": [
                {"title": group.title, "findings": [ranks[each] for each in group.findings]}
                for group in self.groups
            ],
            "notes": self.notes,
            "not_emulated": self.not_emulated,
        }

    def to_html(self) -> str:
        return render_report([self])
