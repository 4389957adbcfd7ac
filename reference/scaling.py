"""Scaled formats. Arrays are float32, so each of NumPy's operations here is one fp32 operation."""

from typing import NamedTuple

import numpy as np

from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FORMATS, Format, Scaling
from fakelowp.reference.rounding import Array, Stream, rounded, stream_of


class Codes(NamedTuple):
    """Groups run along the last axis, but each code has its own copy of its scale."""

    codes: Array  # less the zero point
    scales: Array
    tensor_scale: Array | None = None

    @property
    def values(self) -> Array:
        scaled = self.codes * self.scales
        return np.asarray(scaled if self.tensor_scale is None else scaled * self.tensor_scale, np.float32)


def _group_maxima(x: Array, scaling: Scaling) -> Array:
    """For each value, the largest in its group, and at least 0. NaN if that is not finite."""
    if not scaling.rows or x.size < 2:
        most = np.full_like(x, x.max(initial=0))
    else:
        most = x
        for axis, size in ((-1, scaling.size or x.shape[-1]), (-2, scaling.rows))[: x.ndim]:
            places = np.arange(x.shape[axis])
            most = np.maximum.reduceat(most, places[::size], axis).take(places // size, axis)
    return np.where(np.isfinite(most), np.maximum(most, 0), np.nan)


def _mx_exponents(peak: Array, element: Format, mode: str) -> Array:
    fraction, above = np.frexp(
        np.minimum(peak / element.largest, 2.0**127).astype(np.float32) if mode == "rceil" else peak
    )
    threshold = 1 - 2.0 ** -(element.mantissa_bits + 2)
    raised = {"floor": False, "even": fraction >= threshold}.get(mode, fraction > 0.5)
    power = above - 1 + raised - (0 if mode == "rceil" else element.max_exponent)
    return np.where(fraction > 0, power, -127).clip(-127, 127)


def quantise(x: Array, scaling: Scaling, element: Rounding, scale_rounding: str, stream: Stream) -> Codes:
    """A group with an infinity or a NaN gets a scale of NaN."""
    x = x.astype(np.float64 if scaling.recipe == "mx" else np.float32)
    peak, tiny = _group_maxima(np.abs(x), scaling), np.float32(2.0**-126)
    if scaling.recipe == "mx":
        scales = np.ldexp(peak * 0 + 1, _mx_exponents(peak, scaling.element, scale_rounding))
        return Codes(rounded(x / scales, element, stream), scales.astype(np.float32))
    if scaling.recipe == "nvfp4":
        whole = np.maximum(peak.max(initial=0) / np.float32(2688), np.float32(2.0**-120))
        scales = rounded(
            np.maximum(peak / 6 / whole, 2.0**-6), Rounding(FORMATS["e4m3"], overflow="saturate"), stream
        )
        return Codes(rounded(x * (1 / whole / scales), element, stream), scales, whole)
    if scaling.recipe == "float":
        scales = peak / np.float32(scaling.element.largest)
        return Codes(rounded(x / np.where(scales == 0, 1, scales), element, stream), scales)
    steps = 2**scaling.bits - 1
    if scaling.recipe == "int":
        scales = np.maximum(peak / np.float32(steps / 2), tiny)
        zero = np.float32(2 ** (scaling.bits - 1))
    else:
        below = _group_maxima(-x, scaling)
        scales = np.maximum((_group_maxima(x, scaling) + below) / np.float32(steps), tiny)
        zero = np.rint(below / scales).clip(0, steps)
    return Codes((np.rint(x * (1 / scales)) + zero).clip(0, steps) - zero, scales)


@np.errstate(all="ignore")
def round_scaled(
    x: Array, scaling: Scaling, element: Rounding, scale_rounding: str = "floor", seed: int = 0
) -> Array:
    return quantise(x, scaling, element, scale_rounding, stream_of(seed)).values
