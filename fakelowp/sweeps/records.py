"""What a sweep learns, as plain data. docs/nightly.md defines it as stored."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin

from fakelowp.errors import Error

Record = TypeVar("Record")

PASS, INCONCLUSIVE, UNSUPPORTED = "pass", "inconclusive", "unsupported"
NEW, STILL_FAILING, FLAKY, FIXED = STATUSES = ("new", "still failing", "flaky", "fixed")


class Interruption(Error):
    """Something outside stopped the sweep, and what it had done is safe."""


def summed(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted((Counter(first) + Counter(second)).items()))


@dataclass(frozen=True)
class Night:
    """One run of a plan, however often it was interrupted."""

    key: str
    seed: int
    started: str
    fakelowp: str
    finished: str = ""
    seconds: float = 0.0
    build: dict[str, str] = field(default_factory=dict)  # a version or a digest for each part that ran


@dataclass(frozen=True)
class Tally:
    """Counts of examples. The order in which tallies are added makes no difference."""

    verdicts: dict[str, int] = field(default_factory=dict)
    regimes: dict[str, int] = field(default_factory=dict)  # these three count only what both sides ran
    sizes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)  # by the distance of the worst element, in ULPs
    max_ulp: float = 0.0
    max_abs: float = 0.0
    max_rel: float = 0.0
    refusal: str = ""  # why one of the unsupported examples was

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            summed(self.verdicts, other.verdicts),
            summed(self.regimes, other.regimes),
            summed(self.sizes, other.sizes),
            summed(self.errors, other.errors),
            max(self.max_ulp, other.max_ulp),
            max(self.max_abs, other.max_abs),
            max(self.max_rel, other.max_rel),
            min(filter(None, (self.refusal, other.refusal)), default=""),
        )

    def count(self, verdict: str) -> int:
        return self.verdicts.get(verdict, 0)

    @property
    def examples(self) -> int:
        return sum(self.verdicts.values())

    @property
    def failed(self) -> int:
        return self.examples - sum(map(self.count, (PASS, INCONCLUSIVE, UNSUPPORTED)))

    @property
    def is_futile(self) -> bool:
        """Whether no value was judged. A pass with empty outputs is not among `errors`."""
        return not self.failed and sum(self.errors.values()) <= self.count(INCONCLUSIVE)


@dataclass(frozen=True, order=True)
class Example:
    """A failing example. The smaller of two is the better one to keep."""

    nodes: int
    elements: int
    operator: str
    index: int
    seed: int
    headline: str


@dataclass(frozen=True)
class Cause:
    """Failures that seem to have one cause. Two that share a pair, a culprit and a sign are the same."""

    pair: str
    culprit: str  # the operator at fault, or several joined by "+" if none fails alone
    verdict: str
    signs: list[str]  # settings that each explain it, the likeliest first; or else its symptoms
    example: Example
    found_in: dict[str, int]  # how many of tonight's examples failed, for each operator swept
    first_night: int
    status: str = NEW
    shrunk: bool = False
    explanation: str = ""
    dump: str = ""  # a folder's name
    symptom: str = ""  # that of the failure as it was found, where the signs are settings
    known: str = ""  # the reason that the file of known failures gives, if it covers this one

    @property
    def is_explained(self) -> bool:
        """Whether its signs are settings, not symptoms."""
        return any("=" in sign for sign in self.signs)

    @property
    def labels(self) -> list[str]:
        """The signs by which to call it."""
        return self.signs[:1] if self.is_explained else self.signs


def encode(record: Any) -> str:
    return json.dumps(asdict(record), separators=(",", ":"))


def decode(kind: type[Record], text: Any) -> Record:
    """Raises ValueError unless the text has this record's form. Fields with defaults may be absent."""
    try:
        return _typed(kind, json.loads(text))
    except (TypeError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _typed(kind: Any, value: Any) -> Any:
    container = get_origin(kind)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        types = {each.name: each.type for each in fields(kind)}
        if value.keys() <= types.keys():
            return kind(**{name: _typed(types[name], each) for name, each in value.items()})
    elif container is dict and isinstance(value, dict):
        return {_typed(str, key): _typed(get_args(kind)[1], each) for key, each in value.items()}
    elif container is list and isinstance(value, list):
        return [_typed(get_args(kind)[0], each) for each in value]
    elif kind is str and type(value) is str:
        return value.encode(errors="replace").decode()
    elif (kind is bool and type(value) is bool) or (
        kind is int and type(value) is int and 0 <= value < 2**63
    ):
        return value
    elif kind is float and type(value) in (int, float) and value >= 0:
        return float(value)
    raise ValueError(f"{value!r:.40} is not a valid {getattr(kind, '__name__', kind)}")
