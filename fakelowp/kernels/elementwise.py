"""The kernel that runs a program over broadcast arrays, in one pass."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import Emitter, Value
from fakelowp.kernels.jit import launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, evaluate, item_size

TABLE = "table"  # in place of a dtype: the operand is looked into, not broadcast
_BYTES_AHEAD = 4096
# Such a result would only push everything else out of the cache. A larger one is fresh memory,
# which the system has just brought into the cache by clearing it.
_UNCACHED_BYTES = range(6 * 2**20, 2**25)


def run_elementwise(
    program: Program,
    arrays: Sequence[np.ndarray],
    dtypes: tuple[str, ...],
    shape: tuple[int, ...],
    result_dtype: str,
    seed: int | None = None,
) -> np.ndarray:
    """The result is laid out like the first full-size operand, or in C order if there is a `seed`."""
    size = math.prod(shape)
    streamed = [array for array, dtype in zip(arrays, dtypes, strict=True) if dtype != TABLE]
    if size == 0 or all(
        array.size == 1 or (array.size == size and array.flags.c_contiguous) for array in streamed
    ):
        result = aligned_empty(shape, result_dtype)
        axes = [[size, *(array.itemsize * (array.size > 1) for array in streamed)]]
    else:
        result, streamed, axes = _plan(streamed, shape, result_dtype, keep_layout=seed is None)
    tables = [array for array, dtype in zip(arrays, dtypes, strict=True) if dtype == TABLE]
    arguments = [
        seed or 0,
        result,
        result.nbytes in _UNCACHED_BYTES,
        len(axes),
        *tables,
        *streamed,
        *(word for axis in axes for word in axis),
    ]
    launch(_generate, (program, dtypes, result_dtype), arguments, size, 4 * len(program))
    return result


def _plan(
    arrays: list[np.ndarray], shape: tuple[int, ...], result_dtype: str, keep_layout: bool
) -> tuple[np.ndarray, list[np.ndarray], list[list[int]]]:
    """Lists each axis as its size and every operand's stride, innermost first, merging what it can."""
    arrays = [array.reshape((1,) * (len(shape) - array.ndim) + array.shape) for array in arrays]
    order = list(range(len(shape)))
    model = next((array for array in arrays if array.shape == shape and all(array.strides)), None)
    if keep_layout and model is not None:
        order.sort(key=lambda axis: -abs(model.strides[axis]))
    result = aligned_empty(tuple(shape[axis] for axis in order), result_dtype).transpose(np.argsort(order))
    moving = [axis for axis in reversed(order) if shape[axis] > 1]

    def stride(array: np.ndarray, axis: int) -> int:
        return array.strides[axis] if array.shape[axis] > 1 else 0

    arrays = [
        array
        if stride(array, moving[0]) in (0, array.itemsize)
        else np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
        for array in arrays
    ]
    axes: list[list[int]] = []
    for axis in moving:
        strides = [stride(array, axis) for array in arrays]
        if axes and strides == [inner * axes[-1][0] for inner in axes[-1][1:]]:
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], *strides])
    return result, arrays, axes


def _generate(e: Emitter, program: Program, dtypes: tuple[str, ...], result_dtype: str) -> None:
    streamed = [dtype for dtype in dtypes if dtype != TABLE]
    seed, result, is_large, axis_count = e.arguments(4)
    tables = e.arguments(len(dtypes) - len(streamed))
    bases = e.arguments(len(streamed))
    axes, axis_words = e.remaining_arguments(), 1 + len(streamed)
    row_size, *inner_strides = e.arguments(axis_words)
    # An operand that is constant along a row is read from a one-vector buffer, with a step of zero.
    buffers = [e.scratch(8 * e.width) for _ in streamed]

    def compute(
        position: Value, addresses: Sequence[Value], count: Value | None = None
    ) -> tuple[Value, Value]:
        loaded = (
            as_float(e.load(address, ELEMENTS[dtype], e.width, count), dtype)
            for address, dtype in zip(addresses, streamed, strict=True)
        )
        remaining_tables = iter(tables)
        inputs = [next(remaining_tables if dtype == TABLE else loaded) for dtype in dtypes]
        e.random_key, e.random_position = seed, e.iota() + position
        return result + position * item_size(result_dtype), evaluate(e, program, inputs)

    def whole_vector(bypasses_cache: Value, position: Value, *addresses: Value) -> list[Value]:
        e.prefetch(addresses[0] + _BYTES_AHEAD)
        stored = compute(position, addresses)
        e.branch(bypasses_cache, lambda: e.store_past_cache(*stored), lambda: e.store(*stored))
        return [address + stride * e.width for address, stride in zip(addresses, inner_strides, strict=True)]

    def step_along(axis: Value, rest: Value, *addresses: Value) -> list[Value]:
        size, *strides = (e.word(axes, axis * axis_words + word) for word in range(axis_words))
        return [
            rest // size,
            *(a + stride * (rest % size) for a, stride in zip(addresses, strides, strict=True)),
        ]

    def row(index: Value) -> None:
        first = (index * row_size).at_least(e.start)
        last = (index * row_size + row_size).at_most(e.stop)
        _, *addresses = e.loop(1, axis_count, step_along, [index, *bases])
        for i, (dtype, stride) in enumerate(zip(streamed, inner_strides, strict=True)):
            address = addresses[i] + stride * (first - index * row_size)
            e.store(buffers[i], e.load(address, ELEMENTS[dtype]).splat(e.width))
            addresses[i] = stride.equals(0).select(buffers[i], address)
        bypasses_cache = (is_large > 0) & (first % e.width).equals(0)
        left_over = (last - first) % e.width
        addresses = e.loop(
            first, last - left_over, partial(whole_vector, bypasses_cache), addresses, step=e.width
        )
        e.branch(left_over > 0, lambda: e.store(*compute(last - left_over, addresses, left_over), left_over))

    e.loop(e.start // row_size, (e.stop + row_size - 1) // row_size, row)
    e.builder.fence("seq_cst")
