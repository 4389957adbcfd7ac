"""One or more scans as an HTML page. This places the charts' marks; pages/scan.html draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fakelowp.pages import render
from fakelowp.scanning.measures import describe_error

if TYPE_CHECKING:
    from fakelowp.scanning.result import FindingGroup, Scan

WIDTH, LEFT, RIGHT = 1096, 62, 968
_TOP, _BOTTOM = 14, 164
_MAX_NUMBERED = 5  # harmful findings whose rank is written on the chart


@dataclass(frozen=True)
class LogAxis:
    """Maps 10^low..10^high to heights. What lies beyond is drawn at the ends."""

    low: int
    high: int

    def __call__(self, value: float) -> float:
        exponent = min(max(math.log10(value), self.low), self.high) if value else self.low
        return round(_BOTTOM - (_BOTTOM - _TOP) * (exponent - self.low) / (self.high - self.low), 1)

    def ticks(self) -> list[float]:
        stride = math.ceil((self.high - self.low) / 7)
        return [10.0**exponent for exponent in range(self.low, self.high) if not exponent % stride]


def _range_axis(scan: "Scan") -> LogAxis:
    """Shows the format's limits, or the tensors alone if those are far from them."""
    format = scan.profile.format
    largest = max((figures.span.largest for figures in scan.nodes if figures.span), default=1.0)
    smallest = min((figures.span.smallest for figures in scan.nodes if figures.span), default=1.0)
    high = min(max(largest * 10, min(format.largest * 100, 1e12)), format.largest * 1e6)
    low = max(min(smallest, max(format.smallest / 100, 1e-12)), format.smallest / 1e3)
    return LogAxis(math.floor(math.log10(low)), math.ceil(math.log10(high)))


def render_report(scans: Sequence["Scan"]) -> str:
    """Several scans are those of one model under different profiles."""
    causes: dict[object, dict[int, FindingGroup]] = {}  # under each profile; harmful ones first
    for is_harmful in (True, False):
        for column, scan in enumerate(scans):
            for group in (each for each in scan.groups if each.findings[0].harmful == is_harmful):
                causes.setdefault(group.findings[0].cause, {}).setdefault(column, group)
    return render(
        "scan.html",
        scans=scans,
        causes=causes.values(),
        percent=describe_error,
        frame={"width": WIDTH, "left": LEFT, "right": RIGHT, "top": _TOP, "bottom": _BOTTOM},
        places=_places,
        error_y=LogAxis(-5, 1),
        range_axis=_range_axis,
        numbered=_MAX_NUMBERED,
    )


def _places(scan: "Scan") -> tuple[dict[str, float], float]:
    """Each node's x, and the distance between two."""
    step = (RIGHT - LEFT) / max(len(scan.nodes), 1)
    return {each.name: round(LEFT + step * (at + 0.5), 2) for at, each in enumerate(scan.nodes)}, step
