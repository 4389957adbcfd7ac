"""Rules for pools and Resize."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim
from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    NAN,
    Array,
    Interval,
    also,
    between,
    choose,
    exactly,
    hull,
    jumping,
    largest,
    one_of,
)
from fakelowp.comparison.bound.rules import rule
from fakelowp.comparison.bound.sums import average, divided, summed, terms_of, total
from fakelowp.graph.layouts.axes import channel_groups
from fakelowp.graph.layouts.resize import AxisTaps, resize_taps
from fakelowp.graph.layouts.taps import PADDING, average_counts, gather_taps, tap_positions
from fakelowp.graph.windows import place_windows


def under_taps(x: Interval, positions: Array) -> Interval:
    return x.map(lambda field: gather_taps(field, positions, 0))


@rule("MaxPool")
def max_pool(
    claim: Claim, x: Interval, kernel_shape: Sequence[int], storage_order: int, **placement: Any
) -> tuple[Interval, Interval]:
    sizes = x.shape[2:]
    windows = place_windows(sizes, kernel_shape, **placement)
    positions = tap_positions(sizes, windows)
    real = positions.T != PADDING
    taps = choose(real, under_taps(x.closed(), positions).swapaxes(2, 3), exactly(-np.inf))
    best = also(largest(taps), ~real.any(axis=1), ANYTHING)

    within = np.arange(prod(sizes)).reshape(sizes, order="F" if storage_order else "C")
    index = np.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *(1,) * len(sizes)) * within.size + within
    index = gather_taps(index, positions, 0).swapaxes(2, 3)
    could_win = real & (taps.upper >= best.lower[..., None])
    first, last = (
        np.where(could_win, index, np.inf).min(axis=3),
        np.where(could_win, index, -np.inf).max(axis=3),
    )
    undefined = best.nan | (best.lower == -np.inf)
    indices = also(jumping(between(first, last), best.narrow), undefined, ANYTHING)
    shape = (*x.shape[:2], *windows.counts)

    def admits(answer: Array) -> Array:
        """Any of several equal maxima is right, and nothing between them."""
        names_one = (could_win & (index == answer.reshape(undefined.shape)[..., None])).any(axis=3)
        return (names_one | undefined).reshape(shape)

    return best.reshape(shape), replace(indices.reshape(shape), admits=admits)


@rule("AveragePool")
def average_pool(
    claim: Claim, x: Interval, kernel_shape: Sequence[int], count_include_pad: int, **placement: Any
) -> Interval:
    sizes = x.shape[2:]
    windows = place_windows(sizes, kernel_shape, **placement)
    sums = total(claim, under_taps(x, tap_positions(sizes, windows)).swapaxes(2, 3))
    counts = average_counts(sizes, windows, count_include_pad)
    y = divided(claim, sums.reshape((*x.shape[:2], *windows.counts)), counts)
    return also(y, counts == 0, ANYTHING)


def _one_per_channel(y: Interval, x: Interval) -> Interval:
    return y.reshape(y.shape + (1,) * (len(x.shape) - 2))


rule("GlobalMaxPool")(lambda claim, x: _one_per_channel(largest(x.reshape(channel_groups(x.shape))), x))
rule("GlobalAveragePool")(
    lambda claim, x: _one_per_channel(average(claim, x.reshape(channel_groups(x.shape))), x)
)


@rule("Resize", arrays=(1, 2, 3))
def resize(
    claim: Claim, x: Interval, *geometry: Array | None, extrapolation_value: float, **attributes: Any
) -> Interval:
    """Devices work out coordinates in fp32, so each may drift a little either way."""
    taps_at = partial(resize_taps, x.shape, *geometry, **attributes)
    plans = [taps_at(drift=side * 4 * claim.wide.unit) for side in (0, -1, 1)]
    if attributes.get("mode", "nearest") != "nearest":
        spatial = range(2 if len(x.shape) > 3 else 0, len(x.shape))
        x = _near_specials(x, {*spatial, *(taps.axis for taps in plans[0])})
    results = [_resized(claim, x, plan, claim.scalar(extrapolation_value)) for plan in plans]
    if attributes.get("mode", "nearest") != "nearest":
        return reduce(hull, results)
    return one_of([claim.result.storing(each) for each in results])


def _near_specials(x: Interval, axes: set[int]) -> Interval:
    """A device may give a neighbour the weight 0, even along an axis that keeps its size, and so make NaN."""
    special = (x.flags != 0) | np.isinf(x.most)
    for axis in axes:
        places = np.arange(x.shape[axis])
        special = np.any([special.take(places + step, axis, mode="clip") for step in range(-2, 3)], axis=0)
    return x.flagged(NAN * special)


def _resized(claim: Claim, x: Interval, plan: list[AxisTaps], beyond: Interval) -> Interval:
    claim, rank, outside = replace(claim, accumulator=claim.step, product=claim.step), len(x.shape), False
    for taps in plan:
        rows = x.swapaxes(taps.axis, -1)[..., taps.indices]
        if taps.weights is None:
            x = rows[..., 0, :]
        else:
            # An absolute error, since a + (b - a)·t rounds in proportion to both neighbours.
            weights = exactly(taps.weights).widened(2 * claim.step.unit + 16 * claim.wide.unit)
            x = summed(claim, terms_of(claim, rows, weights, lambda a, b: (a * b).sum(axis=-2), sparse=True))
        x, outside = x.swapaxes(taps.axis, -1), outside | taps.along(taps.outside, rank)
    return choose(outside, beyond, x)
