"""Resize, one axis and one output at a time."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit, operator

_NEAREST = {
    "round_prefer_floor": lambda source: math.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: math.floor(source + 0.5),
    "floor": math.floor,
    "ceil": math.ceil,
}


class Resampling(NamedTuple):
    """Along `axis`, output j is the sum over t of weights[t, j] times input indices[t, j]."""

    axis: int
    indices: Array
    weights: Array | None  # None for `nearest`, which has one tap
    outside: Array  # the outputs that take the extrapolation value, shaped to broadcast along the axis


def _source(j: int, size: int, count: int, scale: float, region: Sequence[float], grid: str) -> float:
    """The input coordinate of output j."""
    start, end = region
    if grid == "tf_crop_and_resize":
        if count == 1:
            return (start + end) * (size - 1) / 2
        return j * (end - start) * (size - 1) / (count - 1) + start * (size - 1)
    if grid == "align_corners":
        return j * (size - 1) / (count - 1) if j else 0.0
    if grid == "asymmetric" or (grid, count) == ("pytorch_half_pixel", 1):
        return j / scale
    shift = size / 2 * (1 - count / (scale * size)) if grid == "half_pixel_symmetric" else 0
    return shift + (j + 0.5) / scale - 0.5


def _weight(distance: float, mode: str, a: float) -> float:
    if mode == "linear":
        return max(1 - distance, 0.0)
    if distance < 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((distance - 5) * distance + 8) * distance * a - 4 * a if 1 < distance < 2 else 0.0


def resamplings(
    shape: Sequence[int],
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    drift: float = 0,
    **how: Any,
) -> list[Resampling]:
    """One for each axis that changes. `drift` moves inexact coordinates by that part of the axis."""
    axes = [axis % len(shape) for axis in how["axes"] or range(len(shape))]
    given, policy = [shape[axis] for axis in axes], how["keep_aspect_ratio_policy"]
    if by_scales := scales is not None and scales.size:
        factors = scales.astype(np.float32).tolist()
        products = np.multiply(given, factors)
        counts = np.where(products < 2**24, np.float32(products), products).astype(int).tolist()
    else:
        counts = sizes.tolist()
        factors = [count / size if size else 1.0 for count, size in zip(counts, given, strict=True)]
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * len(axes)
            counts = [int(factors[0] * size + 0.5) for size in given]
    mode, grid, result = how["mode"], how["coordinate_transformation_mode"], []
    crops, slack = grid == "tf_crop_and_resize", 2.0**-23 if by_scales else 2.0**-50
    for at in np.argsort(axes):
        size, count, scale = given[at], counts[at], factors[at]
        region = np.float64(roi).ravel()[at :: len(axes)].tolist() if crops else [0.0, 1.0]
        if (scale, count, region) == (1, size, [0, 1]):
            continue
        # fp32 surely finds the nearest input for a whole number of copies, or for every 2ⁿth input.
        is_exact = scale * size == count and (scale.is_integer() or math.frexp(scale)[0] == 0.5)
        squeeze = min(scale, 1.0) if how["antialias"] and count else 1.0
        reach = math.ceil({"nearest": 0, "linear": 1, "cubic": 2}[mode] / squeeze)
        indices, weights = np.zeros((2 * reach or 1, count), np.int64), np.zeros((2 * reach, count))
        outside = np.zeros((count, *[1] * (len(shape) - axes[at] - 1)), bool)
        for j in range(count):
            source = _source(j, size, count, scale, region, grid)
            if mode == "nearest" and not crops:  # a scale of 1/3 means a third, though binary has none
                tie = round(2 * source) / 2
                source = tie if abs(source - tie) <= slack * (abs(source) + 0.5) else source
            if mode != "nearest" or crops or not is_exact:
                source += drift * size
            outside[j] = beyond = crops and not 0 <= source <= size - 1
            if mode == "nearest":
                indices[0, j] = _NEAREST[how["nearest_mode"]](source)
                continue
            indices[:, j] = near = range(math.ceil(source) - reach, math.ceil(source) + reach)
            row = [_weight(abs(i - source) * squeeze, mode, how["cubic_coeff_a"]) for i in near]
            if how["exclude_outside"] and not beyond:
                row = [weight if 0 <= i < size else 0.0 for i, weight in zip(near, row, strict=True)]
            weights[:, j] = np.divide(row, sum(row) if how["antialias"] or how["exclude_outside"] else 1)
        result.append(Resampling(axes[at], indices.clip(0, size - 1), weights if reach else None, outside))
    return result


@operator("Resize")
def resize(unit: Unit, x: Array, *geometry: Array | None, extrapolation_value: float, **how: Any) -> Array:
    beyond = np.zeros((), bool)
    for axis, indices, weights, outside in resamplings(x.shape, *geometry, **how):
        terms = [x.take(row, axis) for row in indices]
        if weights is not None:
            terms = list(map(unit.mul, unit.scalar(weights).reshape(len(terms), *outside.shape), terms))
        x, beyond = reduce(unit.add, terms), beyond | outside
    return unit.result(np.where(beyond, unit.scalar(extrapolation_value), x))
