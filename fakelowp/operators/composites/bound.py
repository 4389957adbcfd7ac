"""Rules for the composites whose bodies would allow too little."""

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import ANYTHING, Interval, also, between, jumping


@rule("Det")
def eliminate(claim: Claim, x: Interval) -> Interval:
    """Elimination gives that of a matrix nearby, and Hadamard's inequality says how far that may be."""
    x = x.closed()
    size, largest = x.shape[-1], x.most.max(-2, keepdims=True, initial=0)
    moved = (x.upper - x.lower) / 2 + 4 * size * (claim.inner.unit * largest + claim.inner.tiny)
    lengths, more = np.linalg.norm(x.most, axis=-2), np.linalg.norm(moved, axis=-2)
    y, volume = np.linalg.det(np.nan_to_num(x.lower / 2 + x.upper / 2)), (lengths + more).prod(-1)
    reach = np.maximum(2 * lengths, 1).prod(-1)  # of the products of pivots
    error = volume * (more / (lengths + more)).sum(-1) + size * claim.inner.tiny * reach
    overflows = x.nan.any((-2, -1)) | ~(reach < claim.inner.largest)
    return also(between(y - error, y + error, scale=volume), overflows, ANYTHING)


@rule("Hardmax")
def hardmax(claim: Claim, x: Interval, *, axis: int) -> Interval:
    """ONNX does not say which element of a row with NaN is the maximum, or that any is."""
    x = x.closed()
    undefined = x.nan.any(axis, keepdims=True)
    could_win = undefined | (x.upper >= x.lower.max(axis, keepdims=True, initial=-np.inf))
    is_first = could_win & (could_win.cumsum(axis) == 1)
    is_tie = ((x.lower == x.upper) | ~could_win).all(axis, keepdims=True)
    is_certain = ~undefined & (is_tie | (could_win.sum(axis, keepdims=True) == 1))
    y = between(is_certain & is_first, np.where(is_certain, is_first, could_win))
    return jumping(y, undefined | (x.narrow | ~could_win).all(axis, keepdims=True))
