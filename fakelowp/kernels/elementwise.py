"""The kernel that runs a program over broadcast arrays, in one pass."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fakelowp.kernels.broadcasting import plan_pass
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import Emitter, Value, Values
from fakelowp.kernels.jit import bind, launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, evaluate, item_size

TABLE = "table"  # in place of a dtype: the operand is looked into, not broadcast
_BYTES_AHEAD = 4096
# A short program is bound by memory, and gains by writing whole cache lines at once.
_SHORT_PROGRAM, _UNROLLED = 4, 4
_UNCACHED_BYTES = 6 * 2**20  # a larger result would only push everything else out of the cache


def run_elementwise(
    program: Program,
    arrays: Sequence[np.ndarray],
    dtypes: tuple[str, ...],
    shape: tuple[int, ...],
    result_dtype: str,
    seed: int | None = None,
) -> np.ndarray:
    """The result is laid out like the first full-size operand, or in C order if there is a `seed`."""
    streamed = [array for array, dtype in zip(arrays, dtypes, strict=True) if dtype != TABLE]
    tables = [array for array, dtype in zip(arrays, dtypes, strict=True) if dtype == TABLE]
    plan, streamed = plan_pass(streamed, shape, keep_layout=seed is None)
    result = aligned_empty(plan.shape, result_dtype).transpose(plan.inverse)
    is_large = result.nbytes >= _UNCACHED_BYTES
    arguments = [seed or 0, result, is_large, plan.axis_count, *tables, *streamed, *plan.axes]
    launch(bind(_generate, (program, dtypes, result_dtype), arguments), result.size, 4 * len(program))
    return result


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

    def whole_vectors(count: int, bypasses_cache: Value, position: Value, *addresses: Value) -> Values:
        for line in range(0, 4 * count * e.width, 64):
            e.prefetch(addresses[0] + (_BYTES_AHEAD + line))
        results = []
        for vector in range(count):
            results.append(compute(position + vector * e.width, addresses))
            addresses = tuple(
                a + stride * e.width for a, stride in zip(addresses, inner_strides, strict=True)
            )

        def store(write: Callable[[Value, Value], None]) -> None:
            for address, value in results:
                write(address, value)

        if count == _UNROLLED:
            e.branch(bypasses_cache, partial(store, e.store_past_cache), partial(store, e.store))
        else:
            store(e.store)
        return addresses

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
        for count in (_UNROLLED, 1) if len(program) <= _SHORT_PROGRAM else (1,):
            left_over = (last - first) % (count * e.width)
            body = partial(whole_vectors, count, bypasses_cache)
            addresses = e.loop(first, last - left_over, body, addresses, step=count * e.width)
            first = last - left_over
        e.branch(left_over > 0, lambda: e.store(*compute(first, addresses, left_over), left_over))

    e.loop(e.start // row_size, (e.stop + row_size - 1) // row_size, row)
    e.builder.fence("seq_cst")
