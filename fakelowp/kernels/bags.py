"""The kernel that folds the rows of an embedding table, bag by bag, with a program."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import F32, I8, Emitter, Value, bit_size
from fakelowp.kernels.jit import bind, launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, complete, item_size, name_of
from fakelowp.kernels.target import current_target

_VECTORS = 4  # of totals, kept in registers while a run of rows is added
_RUN = 64  # rows, an even number
_LEAST_AHEAD = 16  # rows to prefetch; tables are far larger than the cache
_TOTAL, _ELEMENT, _WEIGHT = range(3)  # the program's first inputs


def run_bags(
    program: Program,
    table: np.ndarray,
    bits: int,
    columns: int,
    indices: np.ndarray,
    lengths: np.ndarray,
    weights: np.ndarray,
    accumulators: int,
    dtypes: tuple[str, str],
    seed: int,
) -> np.ndarray:
    """Totals of shape (accumulators, bags, columns); a bag's rows take turns among the accumulators.

    The program takes the total, the element, the weight, and a fused row's scale and bias. `dtypes`
    are a total's in the program and in the result. The indices and lengths must be in range.
    """
    width = _VECTORS * current_target().width
    totals = aligned_empty((accumulators, len(lengths), -(-columns // width) * width), dtypes[1])
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=bounds[1:])
    table, weights = np.ascontiguousarray(table), np.ascontiguousarray(weights)
    arguments = [
        *(seed, table, table.shape[1] * table.itemsize, table.nbytes, columns),
        *(np.ascontiguousarray(indices, np.int64), len(indices), bounds, weights),
        *(totals, totals.shape[2] * totals.itemsize, accumulators, len(lengths)),
    ]
    options = (program, name_of(table.dtype), bits, name_of(weights.dtype), *dtypes)
    cost = 16 * columns * len(indices) // max(len(lengths), 1)
    launch(bind(_generate, options, arguments), len(lengths), cost)
    return totals[:, :, :columns]


def _generate(
    e: Emitter, program: Program, table_dtype: str, bits: int, weight_dtype: str, running: str, dtype: str
) -> None:
    seed, table, row_bytes, table_bytes, columns, indices, index_count, bounds, weights = e.arguments(9)
    totals, total_bytes, accumulators, bag_count = e.arguments(4)
    width, element_bits = _VECTORS * e.width, bits or 8 * item_size(table_dtype)
    lanes, parameter = e.width * 4 // item_size(running), "float16" if bits == 4 else "float32"
    vectors, read_bytes = range(0, width, lanes), width * element_bits // 8
    prepared = [e.scratch(8 * _RUN) for _ in program]
    parameters = [e.scratch(4 * _RUN) for _ in range(2 if bits else 0)]
    readable = _padded(e, table, table_bytes, read_bytes)
    per_row: dict[int, Value] = {}

    def slot(place: int, row: Value) -> Value:
        return prepared[place] + row * (bit_size(per_row[place].element) // 8)

    def collect(run: Value, position: Value) -> None:
        """Copies a fused row's scale and bias to where vectors of them can be read."""
        end = table + (e.word(indices, position) + 1) * row_bytes
        for back, space in zip((2, 1), parameters, strict=True):
            value = e.load(end - back * item_size(parameter), ELEMENTS[parameter])
            e.store(space + (position - run) * item_size(parameter), value)

    def prepare(run: Value, first: Value) -> None:
        """Stores the floats that depend on the row alone, a row in each lane."""
        count = (index_count - first).at_most(e.width)
        weight = e.load(weights + first * item_size(weight_dtype), ELEMENTS[weight_dtype], e.width, count)
        inputs = [as_float(weight, weight_dtype)]
        for space in parameters:
            stored = e.load(space + (first - run) * item_size(parameter), ELEMENTS[parameter], e.width)
            inputs.append(as_float(stored, parameter))
        e.random_key, e.random_position = ~seed, e.iota() + first
        for place, value in complete(e, program, dict(enumerate(inputs, _WEIGHT)), {}).items():
            if value.is_float:
                per_row[place] = value
                e.store(slot(place, first - run), value)

    def elements(address: Value) -> Value:
        """Lanes past the row's end hold its neighbours' bytes, and are thrown away."""
        stored = e.load(address, ELEMENTS[table_dtype], lanes // 2 if bits == 4 else lanes)
        if bits == 4:
            doubled = stored.shuffled([lane // 2 for lane in range(lanes)])
            stored = (doubled >> ((e.iota() & 1) * 4).cast("trunc", I8)) & 15
        return as_float(stored, table_dtype)

    def add_row(run: Value, ahead: Value, column: Value, position: Value, *sums: Value) -> list[Value]:
        offset = column * element_bits // 8
        later = table + e.word(indices, (position + ahead).at_most(index_count - 1)) * row_bytes
        for line in (*(offset + skip for skip in range(0, read_bytes, 64)), row_bytes - 1):
            e.prefetch(later + line)
        known = {
            place: e.load(slot(place, position - run), value.element).known(value.format).splat(lanes)
            for place, value in per_row.items()
        }
        address, updated = readable(table + e.word(indices, position) * row_bytes + offset), []
        for first, total in zip(vectors, sums, strict=True):
            inputs = {_TOTAL: total, _ELEMENT: elements(address + first * element_bits // 8)}
            e.random_key, e.random_position = seed + position, e.iota() + column + first
            updated.append(complete(e, program, inputs, known)[len(program) - 1])
        return updated

    def add_run(bag: Value, start: Value, stop: Value, run: Value) -> None:
        end = (run + _RUN).at_most(stop)
        if bits:
            e.loop(run, end, partial(collect, run))
        e.loop(run, end, partial(prepare, run), step=e.width)
        e.width = lanes

        def add_columns(accumulator: Value, column: Value) -> None:
            total = totals + (accumulator * bag_count + bag) * total_bytes
            addresses = [total + (column + first) * item_size(dtype) for first in vectors]
            sums = e.branch(
                run > start,
                lambda: [e.load(address, ELEMENTS[dtype], lanes) for address in addresses],
                lambda: [e.constant(ELEMENTS[dtype], 0, lanes)] * len(addresses),
            )
            sums = sums if running == dtype else [each.widened() for each in sums]
            add = partial(add_row, run, (end - run).at_least(_LEAST_AHEAD), column)
            sums = e.loop(run + accumulator, end, add, sums, step=accumulators)
            for address, each in zip(addresses, sums, strict=True):
                e.store(address, each if running == dtype else each.cast("fptrunc", F32))

        e.loop(0, accumulators, lambda each: e.loop(0, columns, partial(add_columns, each), step=width))

    def add_bag(bag: Value) -> None:
        start, stop = e.word(bounds, bag), e.word(bounds, bag + 1)
        # An empty bag has one empty run, which stores its zeros.
        e.loop(start, stop.at_least(start + 1), partial(add_run, bag, start, stop), step=_RUN)

    e.loop(e.start, e.stop, add_bag)


def _padded(e: Emitter, table: Value, size: Value, reach: int) -> Callable[[Value], Value]:
    """Maps an address in the table to one from which `reach` bytes may be read: near the end, in a copy."""
    copy, end = e.scratch(2 * reach), table + size
    tail = (end - reach).at_least(table)
    e.loop(tail, end, lambda address: e.store(copy + (address - tail), e.load(address, I8)))
    return lambda address: (address < tail).select(address, address + (copy - tail))
