"""Rules for convolutions and pools."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    Array,
    Interval,
    also,
    between,
    choose,
    exactly,
    jumping,
    largest,
)
from fakelowp.comparison.bound.sums import TILE, average, divided, terms_of, tiled, total
from fakelowp.float_flags import blas_matmul
from fakelowp.operators.products.bound import biased
from fakelowp.reference.pooling import over_channels
from fakelowp.reference.windows import (
    PADDING,
    Taps,
    divisors,
    element_numbers,
    filters_of,
    transposed_filters_of,
    transposed_taps,
    window_taps,
)


def _convolved(claim: Claim, x: Interval, filters: Interval, b: Interval | None, taps: Taps) -> Interval:
    (group, count, *_), batch, length = filters.shape, x.shape[0], prod(filters.shape[2:])
    weights, bias = filters.reshape((group, count, length)).swapaxes(1, 2), b and b.reshape((group, 1, count))

    def tile(items: slice, windows: slice) -> Interval:
        under = partial(taps._replace(positions=taps.positions[:, windows]).under, fill=0)
        patches = x[items].map(under)
        patches = patches.reshape((patches.shape[0], group, length, patches.shape[3])).swapaxes(2, 3)
        return biased(claim, terms_of(claim, patches, weights, blas_matmul, sparse=True), bias)

    # Each tile reads all the weights, so it should not be much smaller than they are.
    each, windows = group * max(length, count), prod(taps.counts)
    most = max(TILE // max(each, 1), min(length, count), 1)

    def images(items: slice) -> Interval:
        return tiled(claim, partial(tile, items), windows, most, axis=2)

    y = tiled(claim, images, batch, most // max(windows, 1), axis=0)
    return y.swapaxes(2, 3).reshape((batch, group * count, *taps.counts))


@rule("Conv")
def conv(
    claim: Claim, x: Interval, w: Interval, b: Interval | None = None, *, group: int, **how: Any
) -> Interval:
    taps = window_taps(x.shape[2:], w.shape[2:], **how)
    return _convolved(claim, x, w.map(partial(filters_of, group=group)), b, taps)


@rule("ConvTranspose")
def conv_transpose(
    claim: Claim, x: Interval, w: Interval, b: Interval | None = None, *, group: int, **how: Any
) -> Interval:
    taps = transposed_taps(x.shape[2:], w.shape[2:], **how)
    return _convolved(claim, x, w.map(partial(transposed_filters_of, group=group)), b, taps)


@rule("MaxPool")
def max_pool(claim: Claim, x: Interval, storage_order: int, **placement: Any) -> tuple[Interval, Interval]:
    windows = window_taps(x.shape[2:], placement["kernel_shape"], **placement)
    real = windows.positions.T != PADDING
    taps = choose(real, x.closed().map(partial(windows.under, fill=0)).swapaxes(2, 3), exactly(-np.inf))
    best = also(largest(taps), ~real.any(axis=1), ANYTHING)

    index = windows.under(element_numbers(x.shape, storage_order), 0).swapaxes(2, 3)
    could_win = real & (taps.upper >= best.lower[..., None])
    first = np.where(could_win, index, np.inf).min(axis=3)
    last = np.where(could_win, index, -np.inf).max(axis=3)
    undefined = best.nan | (best.lower == -np.inf)
    indices = also(jumping(between(first, last), best.narrow), undefined, ANYTHING)
    shape = (*x.shape[:2], *windows.counts)

    def admits(answer: Array) -> Array:
        """Any of several equal maxima is right, and nothing between them."""
        names_one = (could_win & (index == answer.reshape(undefined.shape)[..., None])).any(axis=3)
        return (names_one | undefined).reshape(shape)

    return best.reshape(shape), replace(indices.reshape(shape), admits=admits)


@rule("AveragePool")
def average_pool(claim: Claim, x: Interval, count_include_pad: int, **placement: Any) -> Interval:
    taps = window_taps(x.shape[2:], placement["kernel_shape"], **placement)
    counts = divisors(taps, count_include_pad, placement["dilations"])
    y = divided(claim, total(claim, x.map(partial(taps.under, fill=0)).swapaxes(2, 3)), counts)
    return also(y, counts == 0, ANYTHING).reshape((*x.shape[:2], *taps.counts))


rule("GlobalMaxPool")(lambda claim, x: over_channels(x, largest))
rule("GlobalAveragePool")(lambda claim, x: over_channels(x, partial(average, claim)))
