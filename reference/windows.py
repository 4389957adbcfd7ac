"""Which input lies under each tap of each window, worked out one axis at a time."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from fakelowp.reference.rounding import Array

Numbers = Sequence[int] | None

PADDING = -1


class Taps(NamedTuple):
    positions: Array  # by tap and window: the row-major position within a channel, or PADDING
    counts: tuple[int, ...]  # the output's spatial sizes
    within_pads: Array  # by window: how many taps lie on the input or on its declared padding

    def under(self, x: Array, fill: float) -> Array:
        """With the axes batch, channel, tap and window."""
        flat = x.reshape(*x.shape[:2], prod(x.shape[2:]))
        return np.concatenate([flat, np.full((*x.shape[:2], 1), fill, x.dtype)], axis=2)[:, :, self.positions]


def _joined(sizes: Sequence[int], axes: Sequence[Array], ends: Sequence[int]) -> Taps:
    """Each axis has the coordinate of every tap (a row) of every window (a column)."""
    positions = np.zeros((1, 1), np.int64)
    for size, coordinates in zip(sizes, axes, strict=True):
        outer, inner = positions[:, None, :, None], coordinates[None, :, None, :]
        positions = np.where(
            (outer != PADDING) & (inner >= 0) & (inner < size), outer * size + inner, PADDING
        )
        positions = positions.reshape(prod(positions.shape[:2]), -1)
    within = reduce(
        np.multiply.outer, ((each < end).sum(axis=0) for each, end in zip(axes, ends, strict=True))
    )
    return Taps(positions, within.shape, within.ravel())


def window_taps(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Numbers,
    dilations: Numbers,
    pads: Numbers,
    auto_pad: str,
    ceil_mode: int = 0,
    kernel_shape: Numbers = None,  # the attribute, which `kernel` repeats
) -> Taps:
    axes, ends = [], []
    for axis, size in enumerate(sizes):
        stride = strides[axis] if strides else 1
        offsets = np.arange(kernel[axis]) * (dilations[axis] if dilations else 1)
        before, after = pads[axis :: len(sizes)] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):  # just enough for a window to start at every stride
            missing = max((size - 1) // stride * stride + offsets[-1] + 1 - size, 0)
            before = (missing + (auto_pad == "SAME_LOWER")) // 2
            after = missing - before
        last_that_fits = size + after - 1 - offsets[-1]
        starts = np.arange(-before, last_that_fits + (stride if ceil_mode else 1), stride)
        if ceil_mode and starts[-1] >= size:
            starts = starts[:-1]
        axes.append(offsets[:, None] + starts)
        ends.append(size + after)
    return _joined(sizes, axes, ends)


def transposed_taps(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Numbers,
    dilations: Numbers,
    pads: Numbers,
    auto_pad: str,
    output_padding: Numbers,
    output_shape: Numbers,
    kernel_shape: Numbers,
) -> Taps:
    """Input i reaches output i · stride + k · dilation - pad through weight k. Taps run from the last k."""
    axes = []
    for axis, size in enumerate(sizes):
        stride = strides[axis] if strides else 1
        offsets = np.arange(kernel[axis])[::-1] * (dilations[axis] if dilations else 1)
        reached = (size - 1) * stride + offsets[0] + 1 + (output_padding[axis] if output_padding else 0)
        before, after = pads[axis :: len(sizes)] if pads and auto_pad == "NOTSET" else (0, 0)
        count = reached - before - after
        if output_shape or auto_pad.startswith("SAME"):
            count = output_shape[-len(sizes) :][axis] if output_shape else size * stride
            before = (max(reached - count, 0) + (auto_pad != "SAME_UPPER")) // 2
        source, between = np.divmod(np.arange(count) + before - offsets[:, None], stride)
        axes.append(np.where(between, PADDING, source))
    return _joined(sizes, axes, sizes)


def filters_of(w: Array, group: int) -> Array:
    """A Conv's weights, with the axes group, filter, channel and tap."""
    return w.reshape(group, len(w) // group, w.shape[1], prod(w.shape[2:]))


def transposed_filters_of(w: Array, group: int) -> Array:
    return filters_of(w, group).swapaxes(1, 2)[..., ::-1]


def divisors(taps: Taps, count_include_pad: int, dilations: Numbers) -> Array:
    """AveragePool's, by window.

    ONNX's node tests count the taps that ceil_mode puts beyond the padding; torch and ONNX Runtime do
    not. Plain windows follow torch, whose models have them. Dilated ones, which torch lacks, follow ONNX.
    """
    if not count_include_pad:
        return (taps.positions != PADDING).sum(axis=0)
    return (
        np.full_like(taps.within_pads, len(taps.positions)) if max(dilations or [1]) > 1 else taps.within_pads
    )


def element_numbers(shape: Sequence[int], storage_order: int) -> Array:
    """MaxPool's index for each element of its input."""
    within = np.arange(prod(shape[2:])).reshape(shape[2:], order="F" if storage_order else "C")
    return np.add.outer(np.arange(prod(shape[:2])).reshape(shape[:2]) * within.size, within)
