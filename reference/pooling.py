"""Pools."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fakelowp.graph.layouts.axes import channel_groups
from fakelowp.graph.layouts.taps import (
    PADDING,
    average_counts,
    gather_taps,
    max_pool_indices,
    spatial_sizes,
    tap_positions,
)
from fakelowp.graph.windows import place_windows
from fakelowp.reference.registry import operator
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import average, total
from fakelowp.reference.unit import Unit, largest


def _window_maximum(unit: Unit, taps: Array, real: Array) -> Array:
    """Reduces the last axis, where the taps that are not `real` hold -inf."""
    if unit.arithmetic.maximum == "ieee":
        return largest(taps)
    best = np.full(taps.shape[:-1], -np.inf, taps.dtype)
    for tap in range(taps.shape[-1]):
        best = np.where(real[..., tap] & ~(taps[..., tap] < best), taps[..., tap], best)
    return best


@operator("MaxPool")
def max_pool(
    unit: Unit, x: Array, *, kernel_shape: Sequence[int], storage_order: int = 0, **placement: Any
) -> tuple[Array, ...]:
    windows = place_windows(spatial_sizes(x.shape), kernel_shape, **placement)
    positions = tap_positions(x.shape[2:], windows)
    taps = gather_taps(x, positions, -np.inf).swapaxes(2, 3)
    maxima = _window_maximum(unit, taps, positions.T != PADDING).reshape(*x.shape[:2], *windows.counts)
    return unit.result(maxima), max_pool_indices(x, maxima, windows, storage_order)


@operator("AveragePool")
def average_pool(
    unit: Unit, x: Array, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placement: Any
) -> Array:
    sizes = spatial_sizes(x.shape)
    windows = place_windows(sizes, kernel_shape, **placement)
    taps = gather_taps(x, tap_positions(sizes, windows), 0).swapaxes(2, 3)
    sums = total(unit, taps).reshape(*x.shape[:2], *windows.counts)
    return unit.result(unit.div(sums, unit.scalar(average_counts(sizes, windows, count_include_pad))))


def _one_per_channel(y: Array, rank: int) -> Array:
    return y.reshape(*y.shape, *(1,) * (rank - 2))


@operator("GlobalMaxPool")
def global_max_pool(unit: Unit, x: Array) -> Array:
    taps = x.reshape(channel_groups(x.shape))
    return _one_per_channel(unit.result(_window_maximum(unit, taps, np.ones(taps.shape[2], bool))), x.ndim)


@operator("GlobalAveragePool")
def global_average_pool(unit: Unit, x: Array) -> Array:
    return _one_per_channel(unit.result(average(unit, x.reshape(channel_groups(x.shape)))), x.ndim)
