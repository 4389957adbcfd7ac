"""Resize as weighted taps along one axis at a time."""

from functools import partial, reduce
from typing import Any

import numpy as np

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.tensors import ZERO, Tensor, on_host
from fakelowp.operators.resize.geometry import resize_taps


@lowers("Resize")
def resize(
    s: Steps, x: Tensor, *geometry: Tensor | None, extrapolation_value: float, **attributes: Any
) -> Tensor:
    outside, rank = np.zeros((), bool), x.ndim
    for taps in resize_taps(x.shape, *(each.array() if each else None for each in geometry), **attributes):
        terms = [
            Tensor.of(on_host(partial(np.take, indices=row, axis=taps.axis), x), x.rounding)
            for row in taps.indices
        ]
        if taps.weights is not None:
            weights = (
                s.step(s.wide.step(Tensor.of(taps.along(row, rank)))).computed() for row in taps.weights
            )
            terms = list(map(s.mul, weights, terms))
        # One term at a time, so that the number of taps compiles nothing.
        x = reduce(lambda a, b: s.add(a.computed(), b), terms)
        outside = outside | taps.along(taps.outside, rank)
    return s.result(
        s.where_less(ZERO, Tensor.of(outside.astype(np.uint8)), extrapolation_value, x.computed())
    )
