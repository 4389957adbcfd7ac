"""The kernel that folds the rows of an embedding table, bag by bag, with a program."""

import numpy as np

from fakelowp.kernels.emitter import F32, I8, I16, Emitter, Value
from fakelowp.kernels.jit import launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, evaluate, item_size, name_of
from fakelowp.kernels.rounding import decode_half
from fakelowp.kernels.target import current_target

_ROWS_AHEAD = 8  # tables are far larger than the cache
_VECTORS = 4  # at a time, to hide the latency of a row's chain of roundings


def run_bags(
    program: Program,
    table: np.ndarray,
    bits: int,
    columns: int,
    indices: np.ndarray,
    lengths: np.ndarray,
    weights: np.ndarray,
    accumulators: int,
    dtype: str,
    seed: int,
) -> np.ndarray:
    """Totals of shape (bags, accumulators, columns); a bag's rows take turns among the accumulators.

    The program takes the total, the element, the weight, and a fused row's scale and bias. The
    caller has checked that the indices and lengths are in range.
    """
    width = _VECTORS * current_target().width
    totals = np.zeros((len(lengths), accumulators, -(-columns // width) * width), dtype)
    bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    table, weights = np.ascontiguousarray(table), np.ascontiguousarray(weights)
    arguments = [
        *(seed, table, table.shape[1] * table.itemsize, columns, np.ascontiguousarray(indices, np.int64)),
        *(len(indices), bounds, weights, totals, totals.shape[2] * totals.itemsize, accumulators),
        table.ctypes.data + table.nbytes,
    ]
    options = (program, name_of(table.dtype), bits, name_of(weights.dtype), dtype)
    launch(_generate, options, arguments, len(lengths), 16 * columns * len(indices) // max(len(lengths), 1))
    return totals[:, :, :columns]


def _generate(
    e: Emitter, program: Program, table_dtype: str, bits: int, weight_dtype: str, dtype: str
) -> None:
    e.width, e.ties_are_common = _VECTORS * e.width, True
    seed, table, row_bytes, columns, indices, index_count, bounds, weights = e.arguments(8)
    totals, total_bytes, accumulators, table_end = e.arguments(4)

    def scale_and_bias(row_end: Value) -> list[Value]:
        if bits == 4:
            return [decode_half(e.load(row_end - back, I16).splat(e.width)) for back in (4, 2)]
        return [e.load(row_end - back, F32).splat(e.width) for back in (8, 4)] if bits else []

    def elements(row: Value, column: Value) -> Value:
        """Lanes past the row's end hold its neighbours' bytes, and are thrown away."""
        lanes, size = (e.width // 2, 1) if bits == 4 else (e.width, item_size(table_dtype))
        address, element = row + (column // 2 if bits == 4 else column * size), ELEMENTS[table_dtype]
        (stored,) = e.branch(
            address + lanes * size > table_end,
            lambda: [e.load(address, element, lanes, (table_end - address) // size)],
            lambda: [e.load(address, element, lanes)],
            rare=True,
        )
        if bits == 4:
            doubled = stored.shuffled([lane // 2 for lane in range(e.width)])
            stored = (doubled >> ((e.iota() & 1) * 4).cast("trunc", I8)) & 15
        return as_float(stored, table_dtype)

    def bag(number: Value) -> None:
        first = e.word(bounds, number)

        def one_row(position: Value) -> None:
            later = table + e.word(indices, (position + _ROWS_AHEAD).at_most(index_count - 1)) * row_bytes
            e.loop(
                0, row_bytes + 63, lambda offset: e.prefetch(later + offset.at_most(row_bytes - 1)), step=64
            )
            row = table + e.word(indices, position) * row_bytes
            weight = e.load(weights + position * item_size(weight_dtype), ELEMENTS[weight_dtype]).splat(
                e.width
            )
            per_row = [as_float(weight, weight_dtype), *scale_and_bias(row + row_bytes)]
            total = totals + (number * accumulators + ((position - first) & (accumulators - 1))) * total_bytes

            def vector(column: Value) -> None:
                element = elements(row, column)
                address = total + column * item_size(dtype)
                e.random_key, e.random_position = seed + position, e.iota() + column
                e.store(
                    address,
                    evaluate(e, program, [e.load(address, ELEMENTS[dtype], e.width), element, *per_row]),
                )

            e.loop(0, columns, vector, step=e.width)

        e.loop(first, e.word(bounds, number + 1), one_row)

    e.loop(e.start, e.stop, bag)
