"""Conv and ConvTranspose, as matrix products over windows."""

from math import prod
from typing import Any

import numpy as np

from fakelowp.graph.layouts.convolution import conv_windows, transposed_as_conv
from fakelowp.graph.layouts.taps import PADDING, gather_taps, tap_positions
from fakelowp.reference.products import affine
from fakelowp.reference.registry import operator
from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit


@operator("Conv")
def conv(
    unit: Unit, x: Array, w: Array, b: Array | None = None, *, group: int = 1, **placement: Any
) -> Array:
    windows = conv_windows(x.shape, w.shape, None if b is None else b.shape, group, **placement)
    positions = tap_positions(x.shape[2:], windows)
    batch, filters, channels, (taps, count) = len(x), len(w) // group, w.shape[1], positions.shape

    weights = w.reshape(group, filters, channels, taps)
    patches = gather_taps(x, positions, 0).reshape(batch, group, channels, taps, count)
    padded = np.broadcast_to(positions == PADDING, (channels, taps, count))
    if unit.arithmetic.conv_order == "channels_last":
        weights, patches, padded = weights.swapaxes(2, 3), patches.swapaxes(2, 3), padded.swapaxes(0, 1)

    terms = prod(w.shape[1:])
    y = affine(
        unit,
        weights.reshape(group, filters, terms),
        patches.reshape(batch, group, terms, count),
        None if b is None else b.reshape(group, filters, 1),
        skipped=padded.reshape(terms, count) if unit.arithmetic.padding == "skip" else None,
    )
    return y.reshape(batch, len(w), *windows.counts)


@operator("ConvTranspose")
def conv_transpose(unit: Unit, x: Array, w: Array, b: Array | None = None, **attributes: Any) -> Array:
    spread, flipped, placement = transposed_as_conv(x, w, **attributes)
    return conv(unit, spread, flipped, b, **placement)
