"""What every matrix-product kernel shares: cutting the result into register tiles.

The left operand is read in place through offset tables, so a convolution needs no im2col copy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fakelowp.kernels import recording
from fakelowp.kernels.addressing import offsets
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import F64, Emitter, Value, Values
from fakelowp.kernels.jit import Generator, bind, launch
from fakelowp.kernels.packing import PANEL_VECTORS, Packed
from fakelowp.kernels.programs import ELEMENTS, item_size, name_of
from fakelowp.kernels.rounding import draw_quickly, hashed
from fakelowp.kernels.threads import thread_count
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import Format

_GROUPS_A_THREAD = 8  # from which whole groups share the work evenly enough
_WORTH_A_KERNEL = 2**14  # elements of the right operand, from which a row or two get tiles of their own


class Layout(NamedTuple):
    """A tile's height, and the types in memory."""

    rows: int
    left: str
    right: str
    result: str


def run_tiles(
    generator: Generator,
    options: tuple[Any, ...],
    extra_arguments: Sequence[Any],
    tile_rows: int,
    left: np.ndarray,
    term_rank: int,
    right: Packed,
    start: np.ndarray | None,
    dtype: str,
    seed: int,
) -> np.ndarray:
    """`left` has batch axes, row axes, then `term_rank` axes, which become the result's columns."""
    *batch, panel_count, terms, width = right.panels.shape
    batch_axes, row_axes = range(len(batch)), range(len(batch), left.ndim - term_rank)
    shape = (*left.shape[: row_axes.stop], right.columns)
    batches, rows = math.prod(shape[: len(batch)]), math.prod(shape[len(batch) : -1])
    tile_rows = 1 if rows <= 2 and terms * right.columns >= _WORTH_A_KERNEL else tile_rows
    row_tiles = -(-rows // tile_rows)
    padded = aligned_empty((batches, row_tiles * tile_rows, panel_count * width), dtype)
    result = padded[:, :rows, : right.columns].reshape(shape)
    if start is not None:

        def restart() -> None:
            padded[:, rows:] = padded[:, :, right.columns :] = 0
            result[...] = start

        restart()
        recording.add(restart)
    panels = np.broadcast_to(right.panels, (*shape[: len(batch)], panel_count, terms, width))
    group, groups = right.group, right.groups
    arguments = [
        *(left, offsets(left, batch_axes), offsets(left, row_axes, tile_rows)),
        *(offsets(left, range(row_axes.stop, left.ndim)), panels, offsets(panels, batch_axes), padded),
        *(start is not None, terms, row_tiles, panel_count, group, groups, seed, *extra_arguments),
    ]
    layout = Layout(tile_rows, name_of(left.dtype), name_of(panels.dtype), dtype)
    multiply, cost = bind(generator, (layout, *options), arguments), tile_rows * group * width * terms // 2
    is_shared = batches != math.prod(batch)
    if (fill := right.fill) and not is_shared and batches * groups >= _GROUPS_A_THREAD * thread_count():

        def pack_and_multiply(start: int, stop: int) -> None:
            """No thread waits for another's packing, or reads from another's cache."""
            fill(start, stop)
            multiply(start * row_tiles, stop * row_tiles)

        launch(pack_and_multiply, batches * groups, cost * (row_tiles + 1))
    else:
        right.filled()
        launch(multiply, batches * groups * row_tiles, cost)
    return result


class Tiles:
    """The kernel's side of `run_tiles`. A tile's sums are listed row by row."""

    def __init__(
        self, e: Emitter, layout: Layout, formats: Sequence[Format], *roundings: Rounding | None
    ) -> None:
        self._e, self._formats = e, formats
        self._is_random = any(each and each.mode == "stochastic" for each in roundings)
        self._rows, self._left, self._right, self._dtype = layout
        self.vectors = layout.rows * PANEL_VECTORS
        self._zeros = e.scratch(PANEL_VECTORS * e.width * 8)
        e.store(self._zeros, e.constant(F64, 0, PANEL_VECTORS * e.width))
        self._arguments = e.arguments(14)
        self._term_offsets, self.terms, self._seed = (self._arguments[i] for i in (3, 8, 13))

    def for_each(self, compute: Callable[[list[Value]], Values]) -> None:
        """`compute` takes the start values and gives the sums."""
        e, size = self._e, item_size(self._dtype)
        left, left_batches, row_offsets, _, panels, panel_batches, result, has_start = self._arguments[:8]
        row_tiles, panel_count, group, groups = self._arguments[9:13]
        width = PANEL_VECTORS * e.width

        def strip(item: Value) -> None:
            row_tile, first_panel = item % row_tiles, item // row_tiles % groups * group
            batch = item // row_tiles // groups
            matrix = left + e.word(left_batches, batch)
            self._row_addresses = [
                matrix + e.word(row_offsets, row_tile * self._rows + i) for i in range(self._rows)
            ]

            def tile(panel: Value) -> None:
                panel_bytes = self.terms * (width * item_size(self._right))
                self._panel = panels + e.word(panel_batches, batch) + panel * panel_bytes
                self._first_row = (batch << 32) + row_tile * self._rows
                if self._is_random:
                    firsts = (panel * width + vector * e.width for vector in range(PANEL_VECTORS))
                    self._hashes = [hashed(e.iota() + first) for first in firsts]
                corner = ((batch * row_tiles + row_tile) * self._rows * panel_count + panel) * width
                addresses = [
                    result + (corner + panel_count * (row * width) + vector * e.width) * size
                    for row in range(self._rows)
                    for vector in range(PANEL_VECTORS)
                ]
                start = e.branch(
                    has_start > 0,
                    lambda: [e.load(address, ELEMENTS[self._dtype], e.width) for address in addresses],
                    lambda: [e.constant(ELEMENTS[self._dtype], 0, e.width)] * len(addresses),
                )
                for address, total in zip(addresses, compute(start), strict=True):
                    e.store(address, total)

            e.loop(first_panel, (first_panel + group).at_most(panel_count), tile)

        e.loop(e.start, e.stop, strip)

    def factors(self, k: Value, padded: bool = False) -> tuple[list[Value], list[Value]]:
        """Term k's factor for each row, in every lane, and for each vector of columns.

        If `padded`, k may lie past the last term, where both factors are +0.
        """
        e, vector_bytes = self._e, self._e.width * item_size(self._right)

        def load(address: Value, dtype: str, lanes: int = 0) -> Value:
            address = (k < self.terms).select(address, self._zeros) if padded else address
            return e.load(address, ELEMENTS[dtype], lanes)

        offset = e.word(self._term_offsets, k.at_most(self.terms - 1) if padded else k)
        rows = [load(address + offset, self._left).splat(e.width) for address in self._row_addresses]
        line = self._panel + k * (PANEL_VECTORS * vector_bytes)
        if self._right == "bfloat16":
            words = load(line, "float32", e.width).bits
            columns = [(words << 16).as_float(), (words & -(2**16)).as_float()]
        else:
            columns = [load(line + i * vector_bytes, self._right, e.width) for i in range(PANEL_VECTORS)]
        left, right = self._formats
        return [row.known(left) for row in rows], [column.known(right) for column in columns]

    def seed_randomness(self, number: Value, place: Value | int, vectors: int = 1) -> None:
        """Ties stochastic rounding to the element and the addition, not to the tile."""
        if not self._is_random:
            return
        key = self._seed + number + (self._first_row + place // PANEL_VECTORS) * 0x2545F4914F6CDD1D
        left, right = self._hashes
        is_right = (number.like(place) % PANEL_VECTORS).equals(1)
        draw_quickly(key, left.beside(right) if vectors == 2 else is_right.select(right, left))
