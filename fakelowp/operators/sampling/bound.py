"""The rule for an affine grid."""

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import Array, Interval, exactly
from fakelowp.comparison.bound.sums import dot
from fakelowp.operators.sampling.records import grid_points


@rule("AffineGrid")
def affine_grid(claim: Claim, theta: Interval, size: Array, *, align_corners: int) -> Interval:
    """ONNX's function counts from -1 in steps that it has rounded to the type of `theta`."""
    batch, _, *sizes = size.tolist()
    points = grid_points(sizes, align_corners).reshape(-1, len(sizes) + 1)
    errors = np.append(np.full(len(sizes), 6 * claim.step.unit + max(sizes) * claim.wide.unit), 0)
    moved = dot(claim, claim.input.storing(exactly(points)).widened(errors), theta.swapaxes(1, 2))
    return moved.map(lambda field: field.reshape(batch, *sizes, len(sizes)))
