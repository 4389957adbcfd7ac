"""Resize's record."""

from typing import Any

from fakelowp.graph.shapes import axes_of
from fakelowp.operators.resize.geometry import resize_taps, scaled_size
from fakelowp.records import Role, Trait, record


def _check(x: Any, *geometry: Any, extrapolation_value: float, **attributes: Any) -> None:
    resize_taps(x.shape, *geometry, **attributes)


def _shapes(x: Any, roi: Any = None, scales: Any = None, *_: Any, axes: Any, **attributes: Any) -> Any:
    """ONNX multiplies sizes by scales in float64, and the engines in fp32."""
    if x is None or scales is None or not scales.size:
        return []
    factors = dict(zip(axes_of(axes or range(len(x)), len(x)), scales.astype("f4").tolist(), strict=True))
    return [
        tuple(scaled_size(n, factors.get(at, 1)) if isinstance(n, int) else None for at, n in enumerate(x))
    ]


record(
    "Resize",
    Trait.COMPUTES | Trait.FLOAT_SHAPE,
    attributes={
        "mode": "nearest",
        "nearest_mode": "round_prefer_floor",
        "axes": None,
        "coordinate_transformation_mode": "half_pixel",
        "keep_aspect_ratio_policy": "stretch",
        "cubic_coeff_a": -0.75,
        "exclude_outside": 0,
        "antialias": 0,
        "extrapolation_value": 0.0,
    },
    roles=(Role.DATA, Role.INDEX),
    since={"half_pixel_symmetric": 19},
    check=_check,
    shapes=_shapes,
)
