"""Resize's rule."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import NAN, Array, Interval, choose, exactly, hull, one_of
from fakelowp.comparison.bound.sums import summed, terms_of
from fakelowp.reference.resize import Resampling, resamplings


@rule("Resize")
def resize(
    claim: Claim, x: Interval, *geometry: Array | None, extrapolation_value: float, **attributes: Any
) -> Interval:
    """Devices work out coordinates in fp32, so each may drift a little either way."""
    taps_at = partial(resamplings, x.shape, *geometry, **attributes)
    plans = [taps_at(drift=side * 4 * claim.wide.unit) for side in (0, -1, 1)]
    if attributes["mode"] != "nearest":
        spatial = range(2 if len(x.shape) > 3 else 0, len(x.shape))
        x = _near_specials(x, {*spatial, *(taps.axis for taps in plans[0])})
    results = [_resized(claim, x, plan, claim.scalar(extrapolation_value)) for plan in plans]
    if attributes["mode"] != "nearest":
        return reduce(hull, results)
    return one_of([claim.result.storing(each) for each in results])


def _near_specials(x: Interval, axes: set[int]) -> Interval:
    """A device may give a neighbour the weight 0, even along an axis that keeps its size, and so make NaN."""
    special = (x.flags != 0) | np.isinf(x.most)
    for axis in axes:
        places = np.arange(x.shape[axis])
        special = np.any([special.take(places + step, axis, mode="clip") for step in range(-2, 3)], axis=0)
    return x.flagged(NAN * special)


def _resized(claim: Claim, x: Interval, plan: list[Resampling], beyond: Interval) -> Interval:
    claim, outside = replace(claim, accumulator=claim.step, product=claim.step), np.zeros((), bool)
    for taps in plan:
        rows = x.swapaxes(taps.axis, -1)[..., taps.indices]
        if taps.weights is None:
            x = rows[..., 0, :]
        else:
            # An absolute error, since a + (b - a)·t rounds in proportion to both neighbours.
            weights = exactly(taps.weights).widened(2 * claim.step.unit + 16 * claim.wide.unit)
            x = summed(claim, terms_of(claim, rows, weights, lambda a, b: (a * b).sum(axis=-2), sparse=True))
        x, outside = x.swapaxes(taps.axis, -1), outside | taps.outside
    return choose(outside, beyond, x)
