"""Holds outputs against their intervals, and against the exact result where an interval says little."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np

from fakelowp.backends.builtin import Emulator, Exact
from fakelowp.comparison.bound.engine import enclose
from fakelowp.comparison.bound.intervals import MINUS_INFINITY, PLUS_INFINITY, WIDEST, Array, Interval
from fakelowp.comparison.bound.values import Value, as_interval
from fakelowp.comparison.judgement import Judgement, largest_margins
from fakelowp.float_flags import default_flags
from fakelowp.graph import Graph
from fakelowp.graph.precision import float_formats, is_mixed
from fakelowp.profiles import Format, Profile, Rounding, load_builtin, load_profile
from fakelowp.profiles.formats import FP32, FP64, format_of
from fakelowp.reference import round_to

# A plain run that is off by more than this part of an element's scale is no yardstick for it.
_RUINED = 1 / 4


@dataclass(frozen=True)
class _Grain:
    """How finely the claimed precisions resolve one output. The defaults are those of integers."""

    unit: float = 0.0  # the relative error of storing it
    tolerance: float = WIDEST  # the part of its size that is slight
    cancellation: float = WIDEST  # and the part of its terms' size
    smallest: float = 0.0
    smallest_normal: float = 0.0
    largest: float = np.inf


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
    return Yardstick(graph, feeds, claimed).within_bound(outputs)


class Yardstick:
    """How near an answer must be to count as right, for one case and one claim."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Array], claimed: Profile | Format | None) -> None:
        self.graph, self.feeds, self.claimed = graph.bound_to(feeds), feeds, claimed
        converted = claimed.format if isinstance(claimed, Profile) else claimed
        self.converted = None if isinstance(claimed, Profile) and is_mixed(self.graph) else converted
        formats = float_formats(self.graph)
        self.coarsest = self.converted or min(formats, key=lambda each: each.mantissa_bits, default=FP32)

    @cached_property
    def plain_run(self) -> Mapping[str, Array]:
        if self.coarsest == FP64:
            return Exact().compile(self.graph)(self.feeds)
        plain = self.claimed
        if not isinstance(plain, Profile):
            plain = load_builtin(f"fp16-acc32,format={self.coarsest}{',cast=all' * bool(plain)}")
        return Emulator(plain).compile(self.graph)(self.feeds)

    def within_bound(self, outputs: Mapping[str, Array]) -> dict[str, Judgement]:
        allowed, exact = enclose(self.graph, self.feeds, outputs, self.claimed)
        return {
            name: _judged(
                allowed[name],
                outputs[name],
                exact[name].astype(np.float64),
                partial(self._plain, name),
                self.grain(outputs[name]),
            )
            for name in self.graph.outputs
            if name in outputs
        }

    def _plain(self, name: str) -> Array:
        return self.plain_run[name].astype(np.float64)

    def grain(self, output: Array) -> _Grain:
        # An interval that is slight beside a scaled format's own error is narrow, whatever the result's type.
        scalings = self.claimed.arithmetic().scalings if isinstance(self.claimed, Profile) else []
        formats = (self.coarsest, *(each.element for each in scalings))
        return _grain(
            format_of(output.dtype), self.converted, min(formats, key=lambda each: each.mantissa_bits)
        )


def _grain(own: Format | None, converted: Format | None, coarsest: Format) -> _Grain:
    if not own:
        return _Grain()
    stored = [own, converted or own]
    bits = min(each.mantissa_bits for each in stored)
    return _Grain(
        unit=2.0 ** -(bits + 1),
        tolerance=min(2.0 ** (-(min(bits, coarsest.mantissa_bits) + 1) / 2), WIDEST),  # half the digits
        cancellation=64 * 2.0 ** -(max(bits, FP32.mantissa_bits) + 1),
        smallest=max(each.smallest for each in stored),
        smallest_normal=max(each.smallest_normal for each in stored),
        largest=min(each.largest for each in stored),
    )


def _judged(
    allowed: Value, output: Array, exact: Array, plain: Callable[[], Array], grain: _Grain
) -> Judgement:
    x = as_interval(allowed)
    lower, upper = x.lower, x.upper
    if format := format_of(output.dtype):
        stored = Rounding(format, overflow="inf" if format.specials == "ieee" else "saturate")
        lower, upper = (np.where(x.empty, end, round_to(end, stored)) for end in (lower, upper))
    plus, minus = x.flags & PLUS_INFINITY != 0, x.flags & MINUS_INFINITY != 0
    got, ok = np.zeros(x.shape), np.zeros(x.shape, bool)
    if output.shape == x.shape:
        got = output.astype(np.float64)
        ok = (lower <= got) & (got <= upper) | x.nan & np.isnan(got)
        ok = ok | plus & (got == np.inf) | minus & (got == -np.inf)
        ok = ok & x.admits(got) if x.admits else ok
        if not isinstance(allowed, Interval) and allowed.dtype.kind in "iu":  # float64 blurs large ones
            ok = ok & (output == allowed)
    narrow, right, tolerable, margins = _nearness(x, got, exact, plain, grain)
    only_infinity = np.where(plus, np.inf, -np.inf)
    lower, upper = (np.where(x.empty & (plus != minus), only_infinity, end) for end in (lower, upper))
    ok, narrow, undecided, far = map(np.asarray, (ok, narrow, ok & ~right, ok & ~tolerable))
    return Judgement(lower, upper, ok, narrow, undecided, far, margins)


def _nearness(
    x: Interval, got: Array, exact: Array, plain: Callable[[], Array], grain: _Grain
) -> tuple[Array, Array, Array, tuple[float, float]]:
    """Which intervals are narrow, which answers right, which at least not far off; and the margins."""

    def in_range(values: Array) -> Array:
        """An overflow is no distance from the largest value."""
        return np.clip(values, -grain.largest, grain.largest)

    exact = exact if exact.shape == x.shape else np.full(x.shape, np.nan)  # a shape may depend on rounding
    target, lower, upper = in_range(exact), in_range(x.lower), in_range(x.upper)
    sizes = np.where(np.abs(exact) < grain.largest, np.abs(exact), np.where(x.empty, 0, in_range(x.least)))
    sizes = np.maximum(sizes, typical(sizes)) if grain.unit else np.zeros(x.shape)  # an index has no size
    slight = np.fmax(grain.tolerance * sizes, grain.cancellation * x.scale)
    slight = np.minimum(slight, grain.tolerance * grain.largest)
    near = 4 * grain.unit * sizes + 2 * grain.smallest
    narrow = x.empty | (upper - lower <= np.maximum(slight, 2 * near))
    if not narrow.all() and (yardstick := plain()).shape == x.shape:
        scale = np.fmax(in_range(x.scale), sizes)
        near = np.maximum(near, _plain_error(np.abs(in_range(yardstick) - target), scale, grain))
    tolerable = np.maximum(near, slight)

    error = np.abs(in_range(got) - target)
    settled = x.empty | narrow & np.isfinite(got) | np.isnan(got) & np.isnan(exact)
    within = np.clip(target, lower, upper)
    reach = np.fmin(np.maximum(upper - within, within - lower), upper - lower)
    margin = np.where(narrow, reach, np.minimum(reach, tolerable))
    margin = np.where(x.empty | np.isnan(margin) | narrow & bool(x.admits and not grain.unit), 0, margin)
    margins = largest_margins(margin, np.maximum(sizes, grain.smallest_normal or 1))
    return narrow, settled | (error <= near), settled | (error <= tolerable), margins


def typical(sizes: Array, shortest: int = 2) -> Array:
    """The size of an element's neighbours: the least, over the axes, of the median that is not zero.

    The least, so that neither large rows nor large columns excuse small ones. Short axes may be left out.
    """
    medians = []
    for axis in (
        np.flatnonzero(np.greater_equal(sizes.shape, max(shortest, 2))).tolist() if sizes.size else ()
    ):
        zeros = np.count_nonzero(sizes == 0, axis, keepdims=True)
        median = np.take_along_axis(np.sort(sizes, axis), (zeros + sizes.shape[axis] - 1) // 2, axis)
        medians.append(np.where(median > 0, median, np.nan))
    return np.nan_to_num(reduce(np.fmin, medians, np.array(np.nan)))


def _plain_error(errors: Array, scale: Array, grain: _Grain) -> Array:
    """How far off a plain run could be, going by one run's error at this element and at the others."""
    limit = np.maximum(_RUINED * scale, grain.smallest_normal)
    errors = np.where(errors <= limit, errors, 0)
    relative = (errors / scale)[(errors > 0) & (errors <= _RUINED * scale)]
    usual = np.percentile(relative, 90, method="higher") if relative.size else 0
    return np.minimum(np.maximum(2 * errors, 4 * usual * scale), limit)
