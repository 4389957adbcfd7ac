"""Scaled formats: the codes and scales of a tensor whose groups run along its last axis."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fakelowp.emulator.folds import fold
from fakelowp.emulator.steps import Steps
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply, literal, on_host
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FORMATS, Scaling


class Scaled(NamedTuple):
    codes: Tensor  # less the zero point
    scales: Tensor | None = None  # for each row, one for each of its groups
    tensor_scale: Tensor | None = None


def quantise(s: Steps, x: Tensor, scaling: Scaling, element: Rounding, scale_rounding: str) -> Scaled:
    codes, scales, tensor_scale = _in_tiles(s, x, scaling, element, scale_rounding)
    groups = codes.shape[-2]
    scales = scales.computed().moved(np.broadcast_to, (*codes.shape[:-1], 1))
    return Scaled(_untiled(codes, x.shape), _untiled(scales, (*x.shape[:-1], groups)), tensor_scale)


def dequantised(s: Steps, x: Tensor, scaling: Scaling, element: Rounding, scale_rounding: str) -> Tensor:
    codes, scales, tensor_scale = _in_tiles(s, x, scaling, element, scale_rounding)
    values = s.wide.mul(codes, scales)
    return _untiled(s.wide.mul(values, tensor_scale) if tensor_scale else values, x.shape)


def _tiled(x: np.ndarray, scaling: Scaling) -> np.ndarray:
    """The last two axes become four: tiles down, rows in a tile, tiles across, terms in a tile."""
    x = np.atleast_2d(x)
    *outer, height, width = x.shape
    rows, size = max(min(scaling.rows, height), 1), max(min(scaling.size or width, width), 1)
    if height % rows or width % size:
        x = np.pad(x, [*[(0, 0)] * len(outer), (0, -height % rows), (0, -width % size)])
    return x.reshape(*outer, -(-height // rows), rows, -(-width // size), size)


def _untiled(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    def cut(tiles: np.ndarray) -> np.ndarray:
        *outer, down, rows, across, size = tiles.shape
        height, width = (1, 1, *shape)[-2:]
        return tiles.reshape(*outer, down * rows, across * size)[..., :height, :width].reshape(shape)

    return x.computed().moved(cut)


def _largest(s: Steps, x: Tensor, axes: list[int], of: str = "") -> Tensor:
    """At least 0, and NaN unless finite. Folding one axis at a time keeps every lane busy."""

    def larger(most: Tensor, each: Tensor) -> Tensor:
        return apply("maximum", most, apply(of, each) if of else each)

    for axis in axes:
        if of or x.shape[axis] != 1:
            x, of = fold(s, [x], [axis], larger).reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :])), ""
    return s.where_less(x, literal(math.inf), x, literal(math.nan))


def _mx_scale(s: Steps, peak: Tensor, scaling: Scaling, mode: str) -> Tensor:
    exact, element = s.in_float64, scaling.element
    size = exact.step(s.wide.div(peak, element.largest) if mode == "rceil" else peak)
    power = apply("binade", size)
    if mode == "even":
        threshold = exact.mul(power, 2 - 2.0 ** -(element.mantissa_bits + 1))
        power = exact.where_less(size, threshold, power, exact.mul(power, 2))
    elif mode != "floor":
        power = exact.where_less(power, size, exact.mul(power, 2), power)
    power = power if mode == "rceil" else exact.mul(power, 2.0**-element.max_exponent)
    power = exact.exact("minimum", exact.exact("maximum", power, 2.0**-127), 2.0**127)
    return s.wide.step(exact.add(power, exact.mul(peak, ZERO)))


def _in_tiles(
    s: Steps, x: Tensor, scaling: Scaling, element: Rounding, scale_rounding: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    wide, x = s.wide, Tensor.of(on_host(partial(_tiled, scaling=scaling), x))
    x = x if scaling.recipe == "mx" and x.dtype == np.float64 else wide.step(x)
    everywhere = [*range(x.ndim)][::-1]
    largest = partial(_largest, s, x, [x.ndim - 1, x.ndim - 3] if scaling.rows else everywhere)
    at_least = partial(wide.exact, "maximum")
    peak = largest("absolute")
    if scaling.recipe == "mx":
        scales = _mx_scale(s, peak, scaling, scale_rounding).computed()
        # A quotient that underflows float32 is 0 to nearest, but not under a directed rounding.
        exact = wide if element.mode == "nearest_even" and x.dtype != np.float64 else s.in_float64
        return s.round(exact.div(x, scales), element), scales, None
    if scaling.recipe == "nvfp4":
        whole = at_least(wide.div(_largest(s, peak, everywhere), 2688), 2.0**-120).reshape(()).computed()
        stored = Rounding(FORMATS["e4m3"], overflow="saturate")
        scales = s.round(at_least(wide.div(wide.div(peak, 6), whole), 2.0**-6), stored).computed()
        return s.round(wide.mul(x, wide.div(wide.div(ONE, whole), scales).computed()), element), scales, whole
    if scaling.recipe == "float":
        scales = wide.div(peak, scaling.element.largest).computed()
        divisors = s.exact("select", s.exact("equal", scales, ZERO), ONE, scales).computed()
        return s.round(wide.div(x, divisors), element), scales, None
    steps = 2**scaling.bits - 1

    def clamped(whole: Tensor) -> Tensor:
        return wide.exact("minimum", at_least(whole, ZERO), steps)

    if scaling.recipe == "int":
        scales, zero = at_least(wide.div(peak, steps / 2), 2.0**-126).computed(), wide.number(steps // 2 + 1)
    else:
        below = largest("negate")
        scales = at_least(wide.div(wide.add(largest("unsigned_zero"), below), steps), 2.0**-126).computed()
        zero = clamped(apply("half_even", wide.div(below, scales))).computed()
    nearest = apply("half_even", wide.mul(x, wide.div(ONE, scales).computed()))
    return wide.sub(clamped(wide.add(nearest, zero)), zero), scales, None
