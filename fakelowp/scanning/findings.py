"""What a scan found."""

from dataclasses import asdict, dataclass
from typing import Any

from fakelowp.pages import number, visible
from fakelowp.profiles import Profile
from fakelowp.scanning.measures import Span


def describe_error(error: float) -> str:
    if error == float("inf"):
        return "NaN or inf"
    return f"{number(100 * error)}%"


@dataclass(frozen=True)
class Finding:
    """One cause. Errors are relative, as docs/scan.md defines them."""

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
        if self.together > 1:
            return f"{describe_error(self.effect)}, together with {self.together - 1:,} more"
        return describe_error(self.effect)

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return visible(
            f"{self.event} at {self.op} {self.node!r}{module}, step {self.step}: {self.detail}. "
            f"Effect on the outputs: {self.effect_text}"
        )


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
        return (
            f"Under {self.profile} the outputs {state} (tolerance {describe_error(self.tolerance)}). "
            f"Findings: {len(self.harmful):,} harmful, {len(self.harmless):,} harmless."
        )

    def __str__(self) -> str:
        return "\n".join([self.headline, *map(str, self.harmful), *self.notes])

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
        }

    def to_html(self) -> str:
        from fakelowp.scanning.report import render_report

        return render_report(self)
