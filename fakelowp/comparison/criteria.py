"""What counts as agreement."""

import math
from dataclasses import dataclass

from fakelowp.errors import Error, unknown
from fakelowp.profiles import Profile, load_profile

# These hold an answer to the precisions that a device claims, and so need the graph.
CLAIMS = ("bound", "noise", "bound+noise")
KINDS = ("exact", "ulp", "allclose", *CLAIMS)


@dataclass(frozen=True)
class Criterion:
    kind: str
    ulps: int = 0
    rtol: float = 0.0
    atol: float = 0.0
    profile: Profile | None = None  # the precisions that are claimed; None for the graph's own

    def __str__(self) -> str:
        if self.kind == "ulp":
            return f"ulp:{self.ulps}"
        if self.kind == "allclose":
            return f"allclose:{self.rtol!r},{self.atol!r}"
        return f"{self.kind}:{self.profile.name}" if self.profile else self.kind


EXACT = Criterion("exact")
BOTH = Criterion("bound+noise")


def claim_kind(text: str) -> str:
    """Which of CLAIMS the text names, if any. It opens no profile."""
    kind = text.partition(":")[0].strip().lower()
    return kind if kind in CLAIMS else ""


def parse_criterion(given: str | Criterion) -> Criterion:
    """Reads `exact`, `ulp:N`, `allclose:RTOL,ATOL` or one of CLAIMS with an optional `:PROFILE`."""
    if isinstance(given, Criterion):
        return given
    if not isinstance(given, str):
        raise Error(f"a criterion is text such as 'exact' or 'ulp:2', not {given!r:.60}")
    head, colon, argument = (piece.strip() for piece in given.partition(":"))
    kind = head.lower()
    if kind not in KINDS:
        raise unknown("criterion", head, KINDS)
    if kind == "ulp":
        if not (argument.isdecimal() and len(argument) < 20):
            raise Error(f"the criterion {given!r} needs a whole number of ULPs, as in ulp:2")
        return Criterion(kind, ulps=int(argument))
    if kind == "allclose":
        rtol, atol = _tolerances(argument, given)
        return Criterion(kind, rtol=rtol, atol=atol)
    if kind == "exact" and colon:
        raise Error(f"the criterion exact takes no argument, but {given!r} has one")
    return Criterion(kind, profile=load_profile(argument) if colon else None)


def _tolerances(argument: str, given: str) -> list[float]:
    try:
        tolerances = [float(piece) for piece in argument.split(",")]
    except ValueError:
        tolerances = []
    if len(tolerances) != 2 or not all(0 <= each < math.inf for each in tolerances):
        raise Error(
            f"the criterion {given!r} needs a relative and an absolute tolerance, "
            "finite and not negative, as in allclose:1e-3,1e-5"
        )
    return tolerances
