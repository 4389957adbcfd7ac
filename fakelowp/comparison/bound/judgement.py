"""Holds outputs against their intervals."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fakelowp.comparison.bound.discrete import Value, as_interval
from fakelowp.comparison.bound.intervals import MINUS_INFINITY, PLUS_INFINITY, Array, Interval
from fakelowp.comparison.bound.propagation import enclose
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph
from fakelowp.profiles import Format, Profile, Rounding, load_profile
from fakelowp.profiles.formats import format_of
from fakelowp.reference import round_to

# An interval is conclusive up to this part of its element's scale.
_WIDEST = 0.5
# A tensor passes only if this share of its elements is conclusive.
_CONCLUSIVE_SHARE = 0.9


@dataclass(frozen=True)
class Judgement:
    """Every field has the shape that the output should have."""

    lower: Array  # above `upper` where no finite value is legitimate
    upper: Array
    nan: Array  # whether NaN is legitimate
    ok: Array
    conclusive: Array

    @property
    def meaningful(self) -> bool:
        """Whether `ok` everywhere amounts to a pass."""
        return bool(np.count_nonzero(self.conclusive) >= _CONCLUSIVE_SHARE * self.conclusive.size)


@np.errstate(all="ignore")
@default_flags
def judge(
    graph: Graph,
    feeds: Mapping[str, Array],
    outputs: Mapping[str, Array],
    profile: str | Profile | Format | None = None,
) -> dict[str, Judgement]:
    """Judges each of the graph's outputs that `outputs` holds.

    `profile` states the precisions claimed; by default, the graph's own types with an fp32 accumulator.
    A format stands for that default on the graph converted to it.
    An output that later nodes read is their input as it was observed, which judges node by node.
    """
    claimed = load_profile(profile) if isinstance(profile, str) else profile
    allowed = enclose(graph, feeds, outputs, claimed)
    return {name: _judged(allowed[name], outputs[name]) for name in graph.outputs if name in outputs}


def _judged(allowed: Value, output: Array) -> Judgement:
    x = as_interval(allowed)
    lower, upper, scale = x.lower, x.upper, x.scale
    if format := format_of(output.dtype):
        stored = Rounding(format, overflow="inf" if format.specials == "ieee" else "saturate")
        lower, upper = (np.where(x.empty, end, round_to(end, stored)) for end in (lower, upper))
        sizes = np.where(np.isfinite(x.least), x.least, 0)
        typical = np.percentile(sizes, 75, method="lower") if sizes.size else 0
        scale = np.maximum(np.maximum(scale, sizes), max(typical, format.smallest_normal))
    width = np.minimum(upper - lower, x.upper - x.lower)
    conclusive = (lower >= upper) | (np.isfinite(width) & (width <= _WIDEST * scale))

    plus, minus = x.flags & PLUS_INFINITY != 0, x.flags & MINUS_INFINITY != 0
    ok = np.zeros(x.shape, bool)
    if output.shape == x.shape:
        got = output.astype(np.float64)
        ok = (lower <= got) & (got <= upper) | x.nan & np.isnan(got)
        ok = ok | plus & (got == np.inf) | minus & (got == -np.inf)
        if not isinstance(allowed, Interval) and allowed.dtype.kind in "iu":  # float64 blurs large ones
            ok = ok & (output == allowed)
    only_infinity = np.where(plus, np.inf, -np.inf)
    lower, upper = (np.where(x.empty & (plus != minus), only_infinity, end) for end in (lower, upper))
    return Judgement(lower, upper, *map(np.asarray, (x.nan, ok, conclusive)))
