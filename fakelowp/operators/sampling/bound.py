"""The rule for an affine grid."""

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import Array, Interval, exactly
from fakelowp.comparison.bound.sums import dot


@rule("AffineGrid")
def affine_grid(claim: Claim, theta: Interval, size: Array, *, align_corners: int) -> Interval:
    """ONNX's function counts from -1 in steps that it has rounded to the type of `theta`."""
    batch, _, *sizes = size.tolist()
    pixels, last = np.indices(sizes).reshape(len(sizes), -1).T, np.array(sizes) - 1
    places = 2 * pixels / np.maximum(last, 1) - 1 if align_corners else (2 * pixels - last) / (last + 1)
    points = np.hstack([places[:, ::-1], np.ones((len(pixels), 1))])
    errors = np.append(np.full(len(sizes), 6 * claim.step.unit + max(sizes) * claim.wide.unit), 0)
    moved = dot(claim, claim.input.storing(exactly(points)).widened(errors), theta.swapaxes(1, 2))
    return moved.map(lambda field: field.reshape(batch, *sizes, len(sizes)))
