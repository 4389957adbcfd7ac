"""Distances along a format's number line. Arrays here are float64."""

import numpy as np

from fakelowp.profiles import Format


def _exponents(values: np.ndarray, format: Format) -> np.ndarray:
    """Zero and the subnormals share the smallest normal number's exponent, and so its spacing."""
    return np.frexp(np.maximum(np.abs(values), format.smallest_normal))[1] - 1


def nearest(values: np.ndarray, format: Format) -> np.ndarray:
    """The correctly rounded values. Past the largest they are infinite, or NaN if `format` has no inf."""
    shift = format.mantissa_bits - _exponents(values, format)
    rounded = np.ldexp(np.rint(np.ldexp(values, shift)), -shift)
    beyond = {"ieee": np.inf, "finite": format.largest}.get(format.specials, np.nan)
    rounded = np.where(np.abs(rounded) > format.largest, np.copysign(beyond, values), rounded)
    return rounded + 0.0 if format.specials == "fnuz" else rounded


def spacing(values: np.ndarray, format: Format) -> np.ndarray:
    """The size of a step of `format` at each value."""
    return np.ldexp(1.0, _exponents(values, format) - format.mantissa_bits)


def holds(format: Format, values: np.ndarray) -> bool:
    return bool(np.all((nearest(values, format) == values) | np.isnan(values)))


def steps_between(first: np.ndarray, second: np.ndarray, format: Format) -> np.ndarray:
    """How many steps of `format` lie between finite values; part of a step counts as one."""
    binades, offsets = [], []
    for values in (first, second):
        exponents = _exponents(values, format)
        binades.append(np.copysign(exponents - format.min_exponent, values))
        offsets.append(np.ldexp(values, format.mantissa_bits - exponents))
    # Subtracting the two parts apart keeps neighbouring float64 values one step from each other.
    whole = np.ldexp(binades[0] - binades[1], format.mantissa_bits)
    return np.ceil(np.abs(whole + (offsets[0] - offsets[1])))
