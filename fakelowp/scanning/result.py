"""What a scan found."""

from dataclasses import asdict, dataclass, field
from typing import Any

from fakelowp.printing import one_line
from fakelowp.profiles import Profile
from fakelowp.scanning.measures import Span, describe_error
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

    @property
    def effect_text(self) -> str:
        if self.node and self.together > 1:
            return f"{describe_error(self.effect)}, together with {self.together - 1:,} more"
        return describe_error(self.effect)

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
class NodeFigures:
    """The worst over all samples."""

    name: str
    op: str
    narrow: bool
    error: float  # at its outputs, when the whole model follows the profile
    own_error: float
    span: Span | None  # the true magnitudes of its outputs

    def merged(self, other: "NodeFigures") -> "NodeFigures":
        errors = max(self.error, other.error), max(self.own_error, other.own_error)
        return NodeFigures(self.name, self.op, self.narrow, *errors, Span.around([self.span, other.span]))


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

    @property
    def harmful(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.harmful]

    @property
    def harmless(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.harmful]

    @property
    def headline(self) -> str:
        error = max(self.errors.values(), default=0.0)
        state = "hold NaN or inf" if error == float("inf") else f"are off by {describe_error(error)}"
        verdict = f"Under {self.profile} the outputs {state} (tolerance {describe_error(self.tolerance)})."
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
        return "\n".join([self.headline, *map(str, self.harmful), *map(one_line, self.notes)])

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "profile": self.profile.name,
            "tolerance": self.tolerance,
            "samples": self.samples,
            "errors": self.errors,
            "harmful": len(self.harmful),
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
            "not_emulated": self.not_emulated,
        }

    def to_html(self) -> str:
        return render_report(self)
