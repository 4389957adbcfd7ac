"""Resize, one axis at a time."""

from functools import reduce
from typing import Any

import numpy as np

from fakelowp.graph.layouts.resize import resize_taps
from fakelowp.reference.registry import operator
from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit


@operator("Resize", as_stored=(1, 2, 3))
def resize(
    unit: Unit, x: Array, *geometry: Array | None, extrapolation_value: float = 0.0, **attributes: Any
) -> Array:
    outside = np.zeros((), bool)
    for taps in resize_taps(x.shape, *geometry, **attributes):
        terms = [x.take(indices, taps.axis) for indices in taps.indices]
        if taps.weights is not None:
            weights = (taps.along(row, x.ndim) for row in unit.scalar(taps.weights))
            terms = list(map(unit.mul, weights, terms))
        x = reduce(unit.add, terms)
        outside = outside | taps.along(taps.outside, x.ndim)
    return unit.result(np.where(outside, unit.scalar(extrapolation_value), x))
