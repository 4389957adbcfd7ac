"""Operators that make elements: constants, counts and padding."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.graph.limits import checked_shape
from fakelowp.graph.movement.reshaping import integers

_PAD_MODES = ("constant", "reflect", "edge", "wrap")


def constant_of_shape(shape: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    fill = np.float32(0) if value is None else value.reshape(())
    return np.broadcast_to(fill, checked_shape(shape.ravel()))


def range_(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, stash_type: int = 1) -> np.ndarray:
    first, last, step = start.item(), limit.item(), delta.item()
    if not step or not all(map(math.isfinite, (first, last, step))):
        raise Error(f"there is no range from {first} to {last} in steps of {step}")
    if start.dtype.kind in "iu":
        count = math.ceil(Fraction(last - first, step))
    else:
        count = math.ceil((last - first) / step)
    return (first + step * np.arange(*checked_shape([max(count, 0)]))).astype(start.dtype)


def pad(
    x: np.ndarray,
    pads: np.ndarray,
    value: np.ndarray | None = None,
    axes: np.ndarray | None = None,
    mode: str = "constant",
) -> np.ndarray:
    if mode not in _PAD_MODES:
        raise unknown("mode", mode, _PAD_MODES)
    amounts, widths = integers(pads), [(0, 0)] * x.ndim
    padded_axes = range(x.ndim) if axes is None else integers(axes)
    count = len(padded_axes)
    for axis, before, after in zip(padded_axes, amounts[:count], amounts[count:], strict=True):
        widths[axis] = before, after
    checked_shape(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    if mode != "constant":  # negative pads crop, and what they remove is not repeated
        grown: Any = np.maximum(widths, 0)
        return np.pad(x[_kept(x.shape, widths)], grown, mode)  # type: ignore[call-overload]
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    fill = np.zeros((), x.dtype) if value is None or not value.size else value.reshape(())
    result = np.full(shape, fill, np.result_type(x, fill))
    result[_kept(result.shape, [(-before, -after) for before, after in widths])] = x[_kept(x.shape, widths)]
    return result


def _kept(shape: tuple[int, ...], widths: list[tuple[int, int]]) -> tuple[slice, ...]:
    """What is left of each axis once the negative widths are cut from its ends."""
    return tuple(
        slice(max(-before, 0), max(size + min(after, 0), 0))
        for size, (before, after) in zip(shape, widths, strict=True)
    )


def one_hot(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, axis: int = -1) -> np.ndarray:
    count = checked_shape((*indices.shape, depth.item()))[-1]
    positions = indices.astype(np.int64)[..., None]
    hot = np.where(positions < 0, positions + count, positions) == np.arange(count)
    return np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": constant_of_shape,
    "Range": range_,
    "Pad": pad,
    "OneHot": one_hot,
}
