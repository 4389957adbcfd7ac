"""Convolutions, pools and Resize."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fakelowp.emulator.lowering.products import with_bias
from fakelowp.emulator.lowering.registry import ALL, lowers
from fakelowp.emulator.steps import Steps
from fakelowp.emulator.sums import average, dot, fold, largest, total
from fakelowp.emulator.tensors import ZERO, Tensor, readable
from fakelowp.graph.layouts.axes import channel_groups
from fakelowp.graph.layouts.convolution import conv_windows, transposed_as_conv
from fakelowp.graph.layouts.resize import resize_taps
from fakelowp.graph.layouts.taps import average_counts, max_pool_indices, spatial_sizes
from fakelowp.graph.windows import Windows, place_windows
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.products import HOLE_BITS

_HOLE = np.uint32(HOLE_BITS).view(np.float32)
_CACHE_LINE = 16  # values


def _taps(x: Tensor, windows: Windows, fill: Any) -> Tensor:
    """A view with axes batch, channel, windows, kernel, over a padded copy with channels innermost."""
    values = x.array()
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    padded_sizes = map(sum, zip(windows.before, sizes, windows.after, windows.overhang, strict=True))
    # Pixels a power of two apart would compete for the same few cache sets.
    pitch = channels + _CACHE_LINE * (channels % (2 * _CACHE_LINE) == 0)
    space = aligned_empty((batch, *padded_sizes, pitch), "float64" if x.dtype == np.float64 else "float32")
    space.fill(fill)
    padded = np.moveaxis(space[..., :channels], -1, 1)
    inside = [slice(first, first + size) for first, size in zip(windows.before, sizes, strict=True)]
    padded[:, :, *inside] = values
    steps = np.multiply([windows.strides, windows.dilations], padded.strides[2:]).ravel().tolist()
    view = as_strided(
        padded, (batch, channels, *windows.counts, *windows.kernel), (*padded.strides[:2], *steps)
    )
    return Tensor.of(view, x.rounding if fill != -math.inf else None)


@lowers("Conv")
def conv(
    s: Steps, x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int = 1, **placement: Any
) -> Tensor:
    windows = conv_windows(x.shape, w.shape, b.shape if b else None, group, **placement)
    rank, filters, channels = x.ndim - 2, w.shape[0] // group, w.shape[1]
    has_holes = s.arithmetic.padding == "skip" and not s.arithmetic.alignment_bits and x.dtype != np.float64
    has_holes = has_holes and any((*windows.before, *windows.after))
    taps = _taps(x, windows, _HOLE if has_holes else 0)
    taps = taps.reshape((x.shape[0], group, channels, *taps.shape[2:]))
    spatial = range(3, 3 + rank)
    in_taps, in_weights = [2, *(axis + rank for axis in spatial)], [2, *spatial]
    if s.arithmetic.conv_order == "channels_last":
        in_taps, in_weights = [*in_taps[1:], 2], [*spatial, 2]
    left = taps.transpose((1, 0, *spatial, *in_taps))  # group, batch, windows, terms
    right = w.reshape((group, filters, *w.shape[1:])).transpose((0, *in_weights, 1))  # group, terms, filter

    def sums_from(start: Tensor | None) -> Tensor:
        start = start and start.reshape((group, *(1,) * (rank + 1), filters))
        sums = dot(s, left, right, 1, start, has_holes)
        return sums.transpose((1, 0, rank + 2, *range(2, rank + 2))).reshape(
            (x.shape[0], w.shape[0], *windows.counts)
        )

    return with_bias(s, sums_from, b and b.reshape((w.shape[0], *(1,) * rank)))


@lowers("ConvTranspose")
def conv_transpose(s: Steps, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    spread, flipped, placement = transposed_as_conv(x.array(), w.array(), **attributes)
    weights = w.remembered(
        ("flipped", flipped.shape), lambda: Tensor.of(flipped, w.rounding, constant=w.memo is not None)
    )
    return conv(s, Tensor.of(spread, x.rounding), weights, b, **placement)


def _maxima(s: Steps, taps: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    """`real` is 1 except under padding, which Glow skips: its -inf would otherwise erase a NaN."""
    if s.arithmetic.maximum == "ieee":
        return largest(s, taps, axes)

    def keep_later(best: Tensor, tap: Tensor, is_real: Tensor) -> Tensor:
        return s.where_less(ZERO, is_real, s.where_less(tap, best, best, tap), best)

    return fold(s, [taps, real.moved(np.broadcast_to, taps.shape)], axes, keep_later, start=-math.inf)


@lowers("MaxPool")
def max_pool(
    s: Steps, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **placement: Any
) -> tuple[Tensor, ...]:
    windows = place_windows(spatial_sizes(x.shape), kernel_shape, **placement)
    taps, real = (
        _taps(x, windows, -math.inf),
        _taps(Tensor.of(np.ones((1, 1, *x.shape[2:]), np.float32)), windows, 0),
    )
    maxima = _maxima(s, taps, real, range(x.ndim, taps.ndim)).reshape(taps.shape[: x.ndim])
    if not any(s.call.node.outputs[1:]):
        return (s.result(maxima),)
    return s.result(maxima), Tensor.of(
        max_pool_indices(readable(x.array()), maxima.array(), windows, storage_order)
    )


@lowers("AveragePool")
def average_pool(
    s: Steps, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placement: Any
) -> Tensor:
    windows = place_windows(spatial_sizes(x.shape), kernel_shape, **placement)
    taps = _taps(x, windows, 0)
    sums = s.named("sum", total(s, taps, range(x.ndim, taps.ndim)).reshape(taps.shape[: x.ndim]))
    counts = average_counts(x.shape[2:], windows, count_include_pad).astype(np.float32)
    return s.result(s.div(sums, s.named("count", s.step(Tensor.of(counts)))))


@lowers("GlobalMaxPool")
def global_max_pool(s: Steps, x: Tensor) -> Tensor:
    batch, channels, _ = channel_groups(x.shape)
    maxima = _maxima(s, x, Tensor.of(np.ones((), np.float32)), range(2, x.ndim))
    return s.result(maxima.reshape((batch, channels, *(1,) * (x.ndim - 2))))


@lowers("GlobalAveragePool")
def global_average_pool(s: Steps, x: Tensor) -> Tensor:
    channel_groups(x.shape)
    return s.result(average(s, x, range(2, x.ndim)))


@lowers("Resize", unrounded=ALL[1:])
def resize(
    s: Steps, x: Tensor, *geometry: Tensor | None, extrapolation_value: float = 0.0, **attributes: Any
) -> Tensor:
    outside, rank = np.zeros((), bool), x.ndim
    for taps in resize_taps(x.shape, *(each.array() if each else None for each in geometry), **attributes):
        terms = [Tensor.of(x.array().take(indices, taps.axis), x.rounding) for indices in taps.indices]
        if taps.weights is not None:
            weights = (
                s.step(s.wide.step(Tensor.of(taps.along(row, rank)))).computed() for row in taps.weights
            )
            terms = list(map(s.mul, weights, terms))
        # One term at a time, so that the number of taps compiles nothing.
        x = reduce(lambda a, b: s.add(a.computed(), b), terms)
        outside = outside | taps.along(taps.outside, rank)
    return s.result(
        s.where_less(ZERO, Tensor.of(outside.astype(np.uint8)), extrapolation_value, x.computed())
    )
