"""Rounding to a format, and correctly rounded addition.

Results are float32 arrays, which hold every format but fp64.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from fakelowp.profiles import Rounding

Array = np.ndarray
# Gives the generator of stochastic rounding. Making one is slow, so it is asked for only when needed.
Stream = Callable[[], np.random.Generator]

_NUMPY_TYPES = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}


def stream_of(*seeds: int) -> Stream:
    return cache(partial(np.random.default_rng, seeds))


def away(x: Array) -> Array:
    """The nearest integer, with halves going away from zero."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "nearest_even": np.rint,
    "nearest_away": away,
    "toward_zero": np.trunc,
    "up": np.ceil,
    "down": np.floor,
    "odd": lambda x: np.where(x == np.trunc(x), x, np.copysign(np.abs(x) // 2 * 2 + 1, x)),
}


def numpy_type(rounding: Rounding) -> type | None:
    """The NumPy type whose own arithmetic rounds in this way, if there is one."""
    plain = (rounding.mode, rounding.subnormals, rounding.overflow) == ("nearest_even", "keep", "inf")
    return _NUMPY_TYPES.get(rounding.format.name) if plain or rounding.format.name == "fp64" else None


def exponent(x: Array, least: int) -> Array:
    """floor(log2 |x|), but at least `least`. It means nothing for zero, infinity and NaN."""
    return np.maximum(np.frexp(x)[1] - 1, least)


@np.errstate(all="ignore")
def round_to(x: ArrayLike, rounding: Rounding, seed: int = 0) -> Array:
    """Rounds floats, integers or booleans once. The result is float32, or float64 for fp64."""
    return rounded(x, rounding, stream_of(seed))


def rounded(values: ArrayLike, rounding: Rounding, stream: Stream) -> Array:
    x, format = np.asarray(values), rounding.format
    if format.name == "fp64":
        return x.astype(np.float64, copy=False)
    if x.dtype.kind in "iu" and x.itemsize == 8:  # float64 holds each half, but not always the whole
        x = _sum_to_odd((x >> 32).astype(np.float64) * 2**32, (x & 0xFFFFFFFF).astype(np.float64))
    elif x.dtype.char not in "efd":
        x = x.astype(np.float64)
    if native := numpy_type(rounding):
        return np.asarray(x, native).astype(np.float32, copy=False)

    x = x.astype(np.float64, copy=False)
    spacing = np.ldexp(1.0, exponent(x, format.min_exponent) - format.mantissa_bits)
    y = _to_integer(x / spacing, rounding.mode, stream) * spacing
    if rounding.overflow != "unbounded" and (beyond := np.abs(y) > format.largest).any():
        y = np.where(beyond, _overflowed(x, rounding), y)
    y = np.copysign(y, x)
    if rounding.subnormals != "keep":
        zero = np.copysign(0.0, x) if rounding.subnormals == "flush" else 0.0
        y = np.where((np.abs(y) < format.smallest_normal) | (np.abs(x) < rounding.flushes_below), zero, y)
    if rounding.subnormals == "flush_unsigned_and_nan":
        y = np.where(np.isnan(y), 0.0, y)
    return np.asarray(y + 0.0 if format.specials == "fnuz" else y, np.float32)


def _to_integer(x: Array, mode: str, stream: Stream) -> Array:
    if mode != "stochastic":
        return _TO_INTEGER[mode](x)
    whole = np.trunc(x)
    return whole + np.sign(x) * (stream().random(np.shape(x)) < np.abs(x - whole))


def _overflowed(x: Array, rounding: Rounding) -> Array | float:
    """The magnitude that replaces one beyond the format's largest."""
    format = rounding.format
    if rounding.overflow == "saturate" or format.specials == "finite":
        return format.largest
    inward = {"toward_zero": True, "up": x < 0, "down": x > 0}.get(rounding.mode, False)
    return np.where(inward & np.isfinite(x), format.largest, np.inf if format.specials == "ieee" else np.nan)


def rounded_sum(a: Array, b: Array, rounding: Rounding, stream: Stream) -> Array:
    """a + b, rounded once from the exact sum."""
    if a.dtype == b.dtype == np.float32 and numpy_type(rounding) is np.float32:
        return a + b
    a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    if rounding.format.name == "fp64":
        return a + b
    # Negating twice gives an exact zero the sign that IEEE 754 wants when rounding down.
    return rounded(-_sum_to_odd(-a, -b) if rounding.mode == "down" else _sum_to_odd(a, b), rounding, stream)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """The float64 sum, with its last bit set if it is inexact, so that a second rounding is harmless."""
    total = np.asarray(a + b)
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    if not error.any():
        return total
    move = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, error)), total)
