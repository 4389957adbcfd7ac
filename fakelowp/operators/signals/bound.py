"""The rule for a Fourier transform, whose error is spread over all of its results."""

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import ANYTHING, Array, Interval, also, between
from fakelowp.operators.signals.records import transform


@rule("DFT")
def fourier(
    claim: Claim,
    x: Interval,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Interval:
    """Allows for an FFT's stages and for a plain sum, with no term larger than the sum of the magnitudes."""
    x, along = x.closed(), (-2 if axis is None else axis.item(), -1)
    y = transform(np.nan_to_num(x.lower / 2 + x.upper / 2), length, axis, inverse=inverse, onesided=onesided)
    size = max(x.shape[along[0]], y.shape[along[0]], 2) if length is None else length.item()
    total, spread = (
        each.sum(along, keepdims=True) * (1 + (inverse and onesided)) for each in (x.most, x.upper - x.lower)
    )
    roundings, share = 4 * np.log2(2 * size) + 2 * size, 1 / size if inverse else 1
    error = (spread / 2 + roundings * claim.inner.unit * total) * share + roundings * size * claim.inner.tiny
    overflows = x.nan.any(along, keepdims=True) | ~(total * 1.01 < claim.inner.largest)
    return also(between(y - error, y + error, scale=total * share), overflows, ANYTHING)
