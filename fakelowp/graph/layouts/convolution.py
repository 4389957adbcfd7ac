"""The shapes of Conv, and ConvTranspose as a Conv."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.layouts.axes import Shape
from fakelowp.graph.layouts.taps import spatial_sizes
from fakelowp.graph.limits import checked_shape
from fakelowp.graph.windows import Windows, place_windows

Numbers = Sequence[int] | None


def conv_windows(
    x: Shape, w: Shape, b: Shape | None, group: int = 1, kernel_shape: Numbers = None, **placement: Any
) -> Windows:
    """Checks a Conv's shapes and attributes, and places its windows."""
    sizes = spatial_sizes(x)
    if len(w) != len(x) or group < 1 or w[1] * group != x[1] or w[0] % group:
        raise Error(f"weights of shape {list(w)} in {group} groups do not suit an input of shape {list(x)}")
    if kernel_shape and tuple(kernel_shape) != w[2:]:
        raise Error(f"kernel_shape is {list(kernel_shape)}, but the weights have shape {list(w)}")
    if b not in (None, w[:1]):
        raise Error(f"the bias must have shape [{w[0]}], not {list(b or ())}")
    return place_windows(sizes, w[2:], **placement)


def transposed_as_conv(
    x: np.ndarray,
    w: np.ndarray,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    auto_pad: str = "NOTSET",
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The input, weights and attributes of the unpadded Conv that equals this ConvTranspose."""
    sizes = spatial_sizes(x.shape)
    rank = len(sizes)
    if w.ndim != x.ndim or group < 1 or w.shape[0] != x.shape[1] or w.shape[0] % group:
        raise Error(f"weights of shape {list(w.shape)} in {group} groups do not suit {list(x.shape)}")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads, output_padding = pads or (0,) * 2 * rank, output_padding or (0,) * rank
    lengths = {len(strides), len(dilations), len(pads) / 2, len(output_padding)}
    if lengths != {rank} or len(output_shape or sizes) not in (rank, rank + 2):
        raise Error(f"the strides, dilations, pads or output shape do not suit {rank} spatial axes")
    if min(*strides, *dilations) < 1 or min(*pads, *output_padding) < 0:
        raise Error("the strides and dilations must be positive, and the pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"unknown auto_pad {auto_pad!r}")

    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (w.shape[axis + 2] - 1) * dilations[axis]
        full = stride * (size - 1) + reach + 1 + output_padding[axis]
        before, after = (pads[axis], pads[rank + axis]) if auto_pad == "NOTSET" else (0, 0)
        count = full - before - after
        if output_shape or auto_pad.startswith("SAME"):
            count = output_shape[axis - rank] if output_shape else size * stride
            excess = max(full - count, 0)
            before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        if count < 1:
            raise Error(f"the pads leave nothing of axis {axis + 2}")
        x = _spread(x, axis + 2, np.arange(size) * stride + reach - before, count + reach)

    channels, filters, *kernel = w.shape
    by_group = np.flip(w, tuple(range(2, w.ndim))).reshape(group, channels // group, filters, *kernel)
    flipped = by_group.swapaxes(1, 2).reshape(group * filters, channels // group, *kernel)
    return x, flipped, {"group": group, "kernel_shape": kernel_shape, "dilations": tuple(dilations)}


def _spread(x: np.ndarray, axis: int, places: np.ndarray, length: int) -> np.ndarray:
    """Puts the slices of `x` at `places` among zeros, and drops those that fall outside."""
    inside = (places >= 0) & (places < length)
    spread = np.zeros(checked_shape((*x.shape[:axis], length, *x.shape[axis + 1 :])), x.dtype)
    spread.swapaxes(0, axis)[places[inside]] = x.swapaxes(0, axis)[inside]
    return spread
