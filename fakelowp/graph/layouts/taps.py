"""The input element under each tap of each window, for pools and convolutions."""

from math import prod

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.layouts.axes import Shape
from fakelowp.graph.limits import checked_shape
from fakelowp.graph.windows import Windows

PADDING = -1


def _coordinates(windows: Windows) -> list[np.ndarray]:
    """For each axis, input coordinates that broadcast to the shape kernel + counts."""
    rank = len(windows.kernel)
    grid = np.indices(checked_shape((*windows.kernel, *windows.counts), "the table of windows"), sparse=True)
    return [
        grid[axis] * windows.dilations[axis] + grid[rank + axis] * windows.strides[axis] - before
        for axis, before in enumerate(windows.before)
    ]


def tap_positions(sizes: Shape, windows: Windows) -> np.ndarray:
    """Row-major positions in one channel, or PADDING, with shape (taps, windows)."""
    position, inside = np.zeros((), np.int64), np.ones((), bool)
    for size, coordinate in zip(sizes, _coordinates(windows), strict=True):
        position = position * size + coordinate
        inside = inside & (coordinate >= 0) & (coordinate < size)
    return np.where(inside, position, PADDING).reshape(prod(windows.kernel), -1)


def gather_taps(x: np.ndarray, positions: np.ndarray, fill: float) -> np.ndarray:
    """What lies under the taps, with shape (batch, channels, taps, windows)."""
    flat = x.reshape(*x.shape[:2], prod(x.shape[2:]))
    padding = np.full((*x.shape[:2], 1), fill, x.dtype)
    return np.concatenate([flat, padding], axis=2).take(positions, axis=2)


def average_counts(sizes: Shape, windows: Windows, count_include_pad: int) -> np.ndarray:
    """AveragePool's divisors, with shape `windows.counts`.

    ONNX's node tests count the taps that ceil_mode puts beyond the padding; torch and ONNX Runtime do
    not. Plain windows follow torch, whose models have them. Dilated ones, which torch lacks, follow ONNX.
    """
    if count_include_pad and max(windows.dilations) > 1:
        return np.full(windows.counts, prod(windows.kernel))
    counted = np.ones((), bool)
    for axis, coordinate in enumerate(_coordinates(windows)):
        before, after = (windows.before[axis], windows.after[axis]) if count_include_pad else (0, 0)
        counted = counted & (coordinate >= -before) & (coordinate < sizes[axis] + after)
    return counted.sum(axis=tuple(range(len(sizes))))


def max_pool_indices(x: np.ndarray, maxima: np.ndarray, windows: Windows, storage_order: int) -> np.ndarray:
    """Where in `x` each window first holds its maximum; -1 for a window of padding alone."""
    sizes = x.shape[2:]
    positions = tap_positions(sizes, windows)
    taps = gather_taps(x, positions, 0)
    best = maxima.reshape(*x.shape[:2], 1, positions.shape[1])
    holds = ((taps == best) | (np.isnan(taps) & np.isnan(best))) & (positions != PADDING)
    chosen = positions[holds.argmax(axis=2), np.arange(positions.shape[1])]
    if storage_order:
        chosen = np.arange(prod(sizes)).reshape(sizes, order="F").ravel()[chosen]
    channel = np.arange(prod(x.shape[:2])).reshape(*x.shape[:2], 1)
    return np.where(holds.any(axis=2), channel * prod(sizes) + chosen, -1).reshape(maxima.shape)


def spatial_sizes(shape: Shape) -> Shape:
    if len(shape) < 3:
        raise Error(f"the input needs a batch, a channel and a spatial axis, but has shape {list(shape)}")
    return shape[2:]
