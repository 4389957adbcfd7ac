"""The order in which one pass visits broadcast arrays."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fakelowp.kernels.recording import repeated

Shape = tuple[int, ...]
Layout = tuple[Shape, Shape, int]  # an array's shape, strides and item size


class Pass(NamedTuple):
    order: Shape  # of the result's axes in memory, outermost first
    inverse: Shape
    shape: Shape  # in that order
    axis_count: int
    axes: Shape  # each axis as its size and every operand's stride, innermost first
    scattered: Shape  # the operands that have gaps along the innermost axis, and must be compacted


def plan_pass(arrays: list[np.ndarray], shape: Shape, keep_layout: bool) -> tuple[Pass, list[np.ndarray]]:
    """The plan, and the arrays that it is for, among which are compact copies of scattered ones."""
    plan = _plan(_layouts(arrays), shape, keep_layout)
    if not plan.scattered:
        return plan, arrays
    arrays = [
        repeated(_compacted, array, plan) if i in plan.scattered else array for i, array in enumerate(arrays)
    ]
    return _plan_in_order(_layouts(arrays), shape, plan.order), arrays


def _layouts(arrays: list[np.ndarray]) -> tuple[Layout, ...]:
    return tuple([(array.shape, array.strides, array.itemsize) for array in arrays])


def _compacted(array: np.ndarray, plan: Pass) -> np.ndarray:
    array = array.reshape((1,) * (len(plan.order) - array.ndim) + array.shape)
    return np.ascontiguousarray(array.transpose(plan.order)).transpose(plan.inverse)


@lru_cache(maxsize=1024)
def _plan(layouts: tuple[Layout, ...], shape: Shape, keep_layout: bool) -> Pass:
    """Follows the memory order of the first full-size operand, or else C order."""
    order = list(range(len(shape)))
    model = next((strides for own, strides, _ in layouts if own == shape and all(strides)), None)
    if keep_layout and model:
        order.sort(key=lambda axis: -abs(model[axis]))
    return _plan_in_order(layouts, shape, tuple(order))


def _plan_in_order(layouts: tuple[Layout, ...], shape: Shape, order: Shape) -> Pass:
    """Merges neighbouring axes where every operand allows it."""
    axes: list[list[int]] = []
    for axis in reversed(order):
        if shape[axis] == 1:
            continue
        strides = [_stride(layout, axis - len(shape)) for layout in layouts]
        if axes and strides == [inner * axes[-1][0] for inner in axes[-1][1:]]:
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], *strides])
    if math.prod(shape) <= 1:
        axes = [[1, *(0 for _ in layouts)]]
    scattered = [i for i, (_, _, item_size) in enumerate(layouts) if axes[0][1 + i] not in (0, item_size)]
    return Pass(
        order,
        tuple(map(order.index, range(len(shape)))),
        tuple(shape[axis] for axis in order),
        len(axes),
        tuple(word for axis in axes for word in axis),
        tuple(scattered),
    )


def _stride(layout: Layout, axis: int) -> int:
    """`axis` counts from the end, as broadcasting does."""
    shape, strides, _ = layout
    return strides[axis] if -axis <= len(shape) and shape[axis] > 1 else 0
