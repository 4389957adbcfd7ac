"""The emulator's windows, as strided views of a padded copy, and ConvTranspose as a Conv."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fakelowp.errors import Error
from fakelowp.graph.shapes import Shape, checked_shape
from fakelowp.graph.windows import Windows, place_windows

Numbers = Sequence[int] | None


def spatial_sizes(shape: Shape) -> Shape:
    if len(shape) < 3:
        raise Error(f"the input needs a batch, a channel and a spatial axis, but has shape {list(shape)}")
    return shape[2:]


def padded_sizes(sizes: Shape, windows: Windows) -> Shape:
    return tuple(map(sum, zip(windows.before, sizes, windows.after, windows.overhang, strict=True)))


def unpadded(padded: np.ndarray, sizes: Shape, windows: Windows) -> np.ndarray:
    return padded[:, :, *(slice(at, at + size) for at, size in zip(windows.before, sizes, strict=True))]


def taps_of(padded: np.ndarray, windows: Windows) -> np.ndarray:
    """A view with the axes batch, channel, windows and kernel."""
    steps = np.multiply([windows.strides, windows.dilations], padded.strides[2:]).ravel().tolist()
    shape = (*padded.shape[:2], *windows.counts, *windows.kernel)
    return as_strided(padded, shape, (*padded.strides[:2], *steps))


def tap_rows(x: np.ndarray, windows: Windows, fill: Any) -> np.ndarray:
    """A copy with the axes batch, channel and windows, and one more for each window's taps."""
    checked_shape((*x.shape[:2], *windows.kernel, *windows.counts), "its windows")
    padded = np.full((*x.shape[:2], *padded_sizes(x.shape[2:], windows)), fill, x.dtype)
    unpadded(padded, x.shape[2:], windows)[...] = x
    return taps_of(padded, windows).reshape(*x.shape[:2], *windows.counts, prod(windows.kernel))


def average_counts(sizes: Shape, windows: Windows, count_include_pad: int) -> np.ndarray:
    """AveragePool's divisors. docs/arithmetic.md says which taps count."""
    if count_include_pad and max(windows.dilations) > 1:
        return np.full(windows.counts, prod(windows.kernel))
    counted = np.zeros((1, 1, *padded_sizes(sizes, windows)), bool)
    if count_include_pad:
        counted[:, :, *(slice(-past or None) for past in windows.overhang)] = True
    unpadded(counted, sizes, windows)[...] = True
    return taps_of(counted, windows)[0, 0].sum(axis=tuple(range(-len(sizes), 0)))


def indices_of(x: np.ndarray, maxima: np.ndarray, windows: Windows, storage_order: int) -> np.ndarray:
    """Where in `x` each window first holds its maximum; -1 for a window of padding alone."""
    order = (0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else tuple(range(x.ndim))
    numbers = np.arange(x.size).reshape(x.transpose(order).shape).transpose(order)
    places, taps, best = tap_rows(numbers, windows, -1), tap_rows(x, windows, 0), maxima[..., None]
    holds = ((taps == best) | (taps != taps) & (best != best)) & (places >= 0)
    first = np.take_along_axis(places, holds.argmax(axis=-1)[..., None], -1)[..., 0]
    return np.where(holds.any(axis=-1), first, -1)


def conv_windows(x: Shape, w: Shape, group: int, kernel_shape: Numbers = None, **placement: Any) -> Windows:
    """Checks a Conv's shapes and attributes, and places its windows."""
    sizes = spatial_sizes(x)
    if len(w) != len(x) or group < 1 or w[1] * group != x[1] or w[0] % group:
        raise Error(f"weights of shape {list(w)} in {group} groups do not suit an input of shape {list(x)}")
    return place_windows(sizes, w[2:], **placement)


def spread_places(
    x: Shape,
    w: Shape,
    *,
    group: int,
    strides: Numbers,
    dilations: Numbers,
    pads: Numbers,
    output_padding: Numbers,
    output_shape: Numbers,
    auto_pad: str,
    **_: Numbers,
) -> list[tuple[np.ndarray, int]]:
    """Checks a ConvTranspose, which is an unpadded Conv of flipped weights over an input spread among zeros.

    For each spatial axis, it gives the places of the input's slices in that one, and its length.
    """
    sizes = spatial_sizes(x)
    rank = len(sizes)
    if len(w) != len(x) or group < 1 or w[0] != x[1] or w[0] % group:
        raise Error(f"weights of shape {list(w)} in {group} groups do not suit {list(x)}")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads, output_padding = pads or (0,) * 2 * rank, output_padding or (0,) * rank
    lengths = {len(strides), len(dilations), len(pads) / 2, len(output_padding)}
    if lengths != {rank} or len(output_shape or sizes) not in (rank, rank + 2):
        raise Error(f"the strides, dilations, pads or output shape do not suit {rank} spatial axes")
    if min(*strides, *dilations) < 1 or min(*pads, *output_padding) < 0:
        raise Error("the strides and dilations must be positive, and the pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"unknown auto_pad {auto_pad!r}")

    axes = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (w[axis + 2] - 1) * dilations[axis]
        full = stride * (size - 1) + reach + 1 + output_padding[axis]
        before, after = (pads[axis], pads[rank + axis]) if auto_pad == "NOTSET" else (0, 0)
        count = full - before - after
        if output_shape or auto_pad.startswith("SAME"):
            count = output_shape[axis - rank] if output_shape else size * stride
            excess = max(full - count, 0)
            before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        if count < 1:
            raise Error(f"the pads leave nothing of axis {axis + 2}")
        axes.append((np.arange(size) * stride + reach - before, count + reach))
    checked_shape((*x[:2], *(length for _, length in axes)))
    return axes


def spread(x: np.ndarray, axes: list[tuple[np.ndarray, int]]) -> np.ndarray:
    """Slices whose places lie outside are dropped."""
    result = np.zeros((*x.shape[:2], *(length for _, length in axes)), x.dtype)
    kept = [np.flatnonzero((places >= 0) & (places < length)) for places, length in axes]
    targets = [places[each] for (places, _), each in zip(axes, kept, strict=True)]
    result.T[np.ix_(*targets[::-1])] = x.T[np.ix_(*kept[::-1])]
    return result


def flipped(w: np.ndarray, group: int) -> np.ndarray:
    channels, filters, *kernel = w.shape
    by_group = np.flip(w, tuple(range(2, w.ndim))).reshape(group, channels // group, filters, *kernel)
    return by_group.swapaxes(1, 2).reshape(group * filters, channels // group, *kernel)
