"""The emulator's Resize, as weighted taps along one axis at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, isfinite

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.graph.shapes import Shape, axes_of, checked_shape

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}


@dataclass(frozen=True)
class AxisTaps:
    """Output j along `axis` is the sum over t of weights[t, j] times input indices[t, j]."""

    axis: int
    indices: np.ndarray
    weights: np.ndarray | None  # float64; None for `nearest`, which has one tap
    outside: np.ndarray  # the outputs that take the extrapolation value instead

    def along(self, values: np.ndarray, rank: int) -> np.ndarray:
        """One value for each output, shaped to broadcast along the axis."""
        return values.reshape(-1, *(1,) * (rank - self.axis - 1))


def resize_taps(
    shape: Shape,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    mode: str,
    nearest_mode: str,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    antialias: int,
    axes: Sequence[int] | None,
    keep_aspect_ratio_policy: str,
) -> list[AxisTaps]:
    """Checks a Resize, and gives the axes that change, in increasing order."""
    if mode not in _RADII:
        raise unknown("mode", mode, _RADII)
    if nearest_mode not in _NEAREST:
        raise unknown("nearest_mode", nearest_mode, _NEAREST)
    chosen = axes_of(axes, len(shape)) if axes else list(range(len(shape)))
    targets = _targets([shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    counts = dict(enumerate(shape)) | {axis: count for axis, (_, count) in zip(chosen, targets, strict=True)}
    checked_shape(counts.values())
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = [(0.0, 1.0)] * len(chosen)
    if crops:
        if roi is None or roi.size != 2 * len(chosen) or not np.isfinite(roi).all():
            raise Error(f"tf_crop_and_resize needs a roi of {2 * len(chosen)} finite numbers")
        regions = list(zip(*roi.astype(np.float64).reshape(2, -1).tolist(), strict=True))

    changes = []
    for axis, (scale, count), region in sorted(zip(chosen, targets, regions, strict=True)):
        size = shape[axis]
        if (scale, count, region) == (1, size, (0, 1)):
            continue
        source = _sources(coordinate_transformation_mode, size, count, scale, *region)
        if mode == "nearest" and not crops:
            source = _snapped(source, 2.0**-23 if scales is not None and scales.size else 2.0**-50)
        outside = crops & ((source < 0) | (source > size - 1))
        if mode == "nearest":
            indices, weights = _NEAREST[nearest_mode](source)[None], None
        else:
            squeeze = min(scale, 1.0) if antialias and count else 1.0
            reach = ceil(_RADII[mode] / squeeze)
            indices = np.ceil(source) + np.arange(-reach, reach)[:, None]
            weights = _kernel(mode, np.abs(indices - source) * squeeze, cubic_coeff_a)
            if exclude_outside:
                weights = np.where(outside | ((indices >= 0) & (indices < size)), weights, 0.0)
            if antialias or exclude_outside:
                weights = weights / weights.sum(axis=0)
        changes.append(AxisTaps(axis, indices.clip(0, size - 1).astype(np.int64), weights, outside))
    return changes


def _targets(
    given: list[int], scales: np.ndarray | None, sizes: np.ndarray | None, policy: str
) -> list[tuple[float, int]]:
    """The scale and the output size of each resized axis."""
    present = [each for each in (scales, sizes) if each is not None and each.size]
    if len(present) != 1 or present[0].shape != (len(given),):
        raise Error(f"it needs either scales or sizes, with one entry for each of {len(given)} axes")
    values = present[0].tolist()
    if present[0] is scales:
        with np.errstate(over="ignore"):
            values = present[0].astype(np.float32).tolist()
        if not all(isfinite(scale) and scale > 0 for scale in values):
            raise Error(f"the scales {values} must be positive")
        return [(scale, scaled_size(size, scale)) for scale, size in zip(values, given, strict=True)]
    if any(count < 0 or (count and not size) for count, size in zip(values, given, strict=True)):
        raise Error(f"axes of sizes {given} cannot be resized to {values}")
    ratios = [count / size if size else 1.0 for count, size in zip(values, given, strict=True)]
    if policy == "stretch":
        return list(zip(ratios, values, strict=True))
    if policy not in ("not_larger", "not_smaller"):
        raise unknown("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(scale, int(scale * size + 0.5)) for size in given]


def scaled_size(size: int, scale: float) -> int:
    """The product is rounded to fp32, as in ONNX Runtime, so 0.7 of 30 is 21, though fp32's 0.7 is less."""
    product = size * scale
    return int(np.float32(product) if product < 2**24 else product)


def _snapped(source: np.ndarray, error: float) -> np.ndarray:
    """A coordinate that misses a whole or a half only by the scale's relative error is meant to be on it."""
    halves = np.round(2 * source) / 2
    return np.where(np.abs(source - halves) <= error * (np.abs(source) + 0.5), halves, source)


def _sources(
    transformation: str, size: int, count: int, scale: float, start: float, end: float
) -> np.ndarray:
    """The input coordinate of each output."""
    target = np.arange(count, dtype=np.float64)
    if not count:
        return target
    match transformation:
        case "half_pixel":
            return (target + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / (scale * size)) + (target + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (target + 0.5) / scale - 0.5 if count > 1 else target
        case "asymmetric":
            return target / scale
        case "align_corners":
            return target * (size - 1) / max(count - 1, 1)
        case "tf_crop_and_resize" if count > 1:
            return target * (end - start) * (size - 1) / (count - 1) + start * (size - 1)
        case "tf_crop_and_resize":
            return target + (start + end) * (size - 1) / 2
    raise Error(f"unknown coordinate_transformation_mode {transformation!r}")


def _kernel(mode: str, distance: np.ndarray, a: float) -> np.ndarray:
    if mode == "linear":
        return np.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance < 1, near, np.where((distance > 1) & (distance < 2), far, 0.0))
