"""The rule for a determinant."""

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import ANYTHING, Interval, also, between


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
