"""Pools."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import average, total
from fakelowp.reference.unit import Unit, largest, operator
from fakelowp.reference.windows import PADDING, divisors, element_numbers, window_taps


def _window_maximum(unit: Unit, taps: Array, real: Array) -> Array:
    """Reduces the last axis, where the taps that are not `real` hold -inf."""
    if unit.arithmetic.maximum == "ieee":
        return largest(taps)
    best = np.full(taps.shape[:-1], -np.inf, taps.dtype)
    for tap in range(taps.shape[-1]):
        best = np.where(real[..., tap] & ~(taps[..., tap] < best), taps[..., tap], best)
    return best


@operator("MaxPool")
def max_pool(unit: Unit, x: Array, *, storage_order: int, **placement: Any) -> tuple[Array, Array]:
    """The index is that of the first tap to hold the maximum, or -1 for a window of padding alone."""
    taps = window_taps(x.shape[2:], placement["kernel_shape"], **placement)
    values, real = taps.under(x, -np.inf).swapaxes(2, 3), taps.positions.T != PADDING
    maxima, indices = _window_maximum(unit, values, real), np.full(values.shape[:3], -1)
    numbers = taps.under(element_numbers(x.shape, storage_order), -1)
    for tap in reversed(range(real.shape[1])):
        holds = (values[..., tap] == maxima) | np.isnan(values[..., tap]) & np.isnan(maxima)
        indices = np.where(holds & real[:, tap], numbers[:, :, tap], indices)
    shape = (*x.shape[:2], *taps.counts)
    return unit.result(maxima).reshape(shape), indices.reshape(shape)


@operator("AveragePool")
def average_pool(unit: Unit, x: Array, *, count_include_pad: int, **placement: Any) -> Array:
    taps = window_taps(x.shape[2:], placement["kernel_shape"], **placement)
    counts = unit.scalar(divisors(taps, count_include_pad, placement["dilations"]))
    y = unit.result(unit.div(total(unit, taps.under(x, 0).swapaxes(2, 3)), counts))
    return y.reshape(*x.shape[:2], *taps.counts)


def over_channels(x: Any, formula: Callable[[Any], Any]) -> Any:
    """`formula` reduces the last axis, which has all of a channel."""
    batch, channels, *sizes = x.shape
    return formula(x.reshape((batch, channels, prod(sizes)))).reshape((batch, channels, *[1] * len(sizes)))


@operator("GlobalMaxPool")
def global_max_pool(unit: Unit, x: Array) -> Array:
    return unit.result(over_channels(x, lambda row: _window_maximum(unit, row, np.ones(row.shape[2], bool))))


operator("GlobalAveragePool")(lambda unit, x: unit.result(over_channels(x, lambda row: average(unit, row))))
