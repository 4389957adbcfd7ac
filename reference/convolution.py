"""Conv and ConvTranspose, as matrix products over windows."""

from math import prod
from typing import Any

import numpy as np

from fakelowp.reference.products import affine
from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit, operator
from fakelowp.reference.windows import (
    PADDING,
    Taps,
    filters_of,
    transposed_filters_of,
    transposed_taps,
    window_taps,
)


def _convolved(unit: Unit, x: Array, weights: Array, b: Array | None, taps: Taps, skips: bool) -> Array:
    """The weights have the axes group, filter, channel and tap."""
    (group, filters, channels, _), shape = weights.shape, taps.positions.shape
    patches = taps.under(x, 0).reshape(len(x), group, channels, *shape)
    padded = np.broadcast_to(taps.positions == PADDING, (channels, *shape))
    if unit.arithmetic.conv_order == "channels_last":
        weights, patches, padded = weights.swapaxes(2, 3), patches.swapaxes(2, 3), padded.swapaxes(0, 1)

    terms, count = prod(weights.shape[2:]), shape[1]
    y = affine(
        unit,
        patches.reshape(len(x), group, terms, count).mT,
        weights.reshape(group, filters, terms).mT,
        None if b is None else b.reshape(group, 1, filters),
        skipped=padded.reshape(terms, count).T if skips else None,
    )
    return y.mT.reshape(len(x), group * filters, *taps.counts)


@operator("Conv")
def conv(unit: Unit, x: Array, w: Array, b: Array | None = None, *, group: int, **placement: Any) -> Array:
    taps = window_taps(x.shape[2:], w.shape[2:], **placement)
    return _convolved(unit, x, filters_of(w, group), b, taps, unit.arithmetic.skips_padding)


@operator("ConvTranspose")
def conv_transpose(
    unit: Unit, x: Array, w: Array, b: Array | None = None, *, group: int, **placement: Any
) -> Array:
    """A tap that no input reaches multiplies a zero, whatever the `padding` knob says."""
    taps = transposed_taps(x.shape[2:], w.shape[2:], **placement)
    return _convolved(unit, x, transposed_filters_of(w, group), b, taps, skips=False)
