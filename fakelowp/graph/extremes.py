"""The `extreme_constants` knob."""

import numpy as np

from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import FP32


def with_extremes_clamped(array: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Models write "the lowest number" into masks as -FLT_MAX; in a narrow model it is that type's."""
    extreme = FP32.largest
    converts = arithmetic.extreme_constants == "clamp" and array.dtype == np.float32
    if not converts or -extreme < array.min(initial=0) <= array.max(initial=0) < extreme:
        return array
    largest = np.copysign(np.float32(min(arithmetic.format.largest, extreme)), array)
    return np.where(np.abs(array) == extreme, largest, array)
