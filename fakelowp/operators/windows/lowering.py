"""Convolutions and pools."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.emulator.folds import fold
from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.sums import average, dot, largest, total
from fakelowp.emulator.tensors import ZERO, Tensor, on_host, readable
from fakelowp.graph.windows import Windows, place_windows
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.products import HOLE_BITS
from fakelowp.kernels.recording import add
from fakelowp.operators.products.lowering import with_bias
from fakelowp.operators.windows import geometry

_HOLE = np.uint32(HOLE_BITS).view(np.float32)
_CACHE_LINE = 16  # values


def _taps(x: Tensor, windows: Windows, fill: Any) -> Tensor:
    """A view with axes batch, channel, windows, kernel, over a padded copy with channels innermost."""
    values, (batch, channels), sizes = x.buffer(), x.shape[:2], x.shape[2:]
    # Pixels a power of two apart would compete for the same few cache sets.
    pitch = channels + _CACHE_LINE * (channels % (2 * _CACHE_LINE) == 0)
    space = aligned_empty(
        (batch, *geometry.padded_sizes(sizes, windows), pitch),
        "float64" if x.dtype == np.float64 else "float32",
    )
    space.fill(fill)
    padded = np.moveaxis(space[..., :channels], -1, 1)
    copy = partial(np.copyto, geometry.unpadded(padded, sizes, windows), values, "unsafe")
    copy()
    add(copy)
    return Tensor.of(geometry.taps_of(padded, windows), x.rounding if fill != -math.inf else None)


@lowers("Conv")
def conv(s: Steps, x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int, **placement: Any) -> Tensor:
    windows = geometry.conv_windows(x.shape, w.shape, group, **placement)
    rank, filters, channels = x.ndim - 2, w.shape[0] // group, w.shape[1]
    has_holes = s.arithmetic.skips_padding and x.dtype != np.float64
    has_holes = has_holes and any((*windows.before, *windows.after))
    taps = _taps(x, windows, _HOLE if has_holes else 0)
    taps = taps.reshape((x.shape[0], group, channels, *taps.shape[2:]))
    spatial = range(3, 3 + rank)
    in_taps, in_weights = [2, *(axis + rank for axis in spatial)], [2, *spatial]
    if s.arithmetic.conv_order == "channels_last":
        in_taps, in_weights = [*in_taps[1:], 2], [*spatial, 2]
    left = taps.transpose((1, 0, *spatial, *in_taps))  # group, batch, windows, terms
    right = w.reshape((group, filters, *w.shape[1:])).transpose((0, *in_weights, 1))  # group, terms, filter
    rows = left.shape[: rank + 2]
    if s.arithmetic.scalings:  # a tile of scales runs on from one row of windows to the next
        left = left.reshape((*rows[:2], math.prod(rows[2:]), *left.shape[rank + 2 :]))

    def sums_from(start: Tensor | None) -> Tensor:
        start = start and start.reshape((group, *(1,) * (left.ndim - rank - 2), filters))
        sums = dot(s, left, right, 1, start, has_holes).reshape((*rows, filters))
        return sums.transpose((1, 0, rank + 2, *range(2, rank + 2))).reshape(
            (x.shape[0], w.shape[0], *windows.counts)
        )

    return with_bias(s, sums_from, b and b.reshape((w.shape[0], *(1,) * rank)))


@lowers("ConvTranspose")
def conv_transpose(s: Steps, x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    places, group = geometry.spread_places(x.shape, w.shape, **attributes), attributes["group"]
    spread = Tensor.of(on_host(partial(geometry.spread, axes=places), x), x.rounding)
    return conv(
        s, spread, w.moved(geometry.flipped, group), b, group=group, dilations=attributes["dilations"]
    )


def _maxima(s: Steps, taps: Tensor, real: Tensor, axes: Sequence[int]) -> Tensor:
    """`real` is 1 except under padding, which Glow skips: its -inf would otherwise erase a NaN."""
    if s.arithmetic.maximum == "ieee":
        return largest(s, taps, axes)

    def keep_later(best: Tensor, tap: Tensor, is_real: Tensor) -> Tensor:
        return s.where_less(ZERO, is_real, s.where_less(tap, best, best, tap), best)

    return fold(s, [taps, real.moved(np.broadcast_to, taps.shape)], axes, keep_later, start=-math.inf)


@lowers("MaxPool")
def max_pool(
    s: Steps, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int, **placement: Any
) -> tuple[Tensor, ...]:
    windows = place_windows(x.shape[2:], kernel_shape, **placement)
    taps = _taps(x, windows, -math.inf)
    real = _taps(Tensor.of(np.ones((1, 1, *x.shape[2:]), np.float32)), windows, 0)
    maxima = _maxima(s, taps, real, range(x.ndim, taps.ndim)).reshape(taps.shape[: x.ndim])
    if not any(s.node.outputs[1:]):
        return (s.result(maxima),)
    find = partial(geometry.indices_of, windows=windows, storage_order=storage_order)
    return s.result(maxima), Tensor.of(on_host(lambda x, maxima: find(readable(x), maxima), x, maxima))


@lowers("AveragePool")
def average_pool(
    s: Steps, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int, **placement: Any
) -> Tensor:
    windows = place_windows(x.shape[2:], kernel_shape, **placement)
    taps = _taps(x, windows, 0)
    sums = s.named("sum", total(s, taps, range(x.ndim, taps.ndim)).reshape(taps.shape[: x.ndim]))
    counts = geometry.average_counts(x.shape[2:], windows, count_include_pad).astype(np.float32)
    return s.result(s.div(sums, s.named("count", s.step(Tensor.of(counts)))))


@lowers("GlobalMaxPool")
def global_max_pool(s: Steps, x: Tensor) -> Tensor:
    maxima = _maxima(s, x, Tensor.of(np.ones((), np.float32)), range(2, x.ndim))
    return s.result(maxima.reshape(x.shape[:2] + (1,) * (x.ndim - 2)))


@lowers("GlobalAveragePool")
def global_average_pool(s: Steps, x: Tensor) -> Tensor:
    return s.result(average(s, x, range(2, x.ndim)))
