"""Rounds the right operand of a matrix product, and lays it out in the order that tiles read it."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fakelowp.kernels.addressing import offsets
from fakelowp.kernels.buffers import aligned_empty
from fakelowp.kernels.emitter import Emitter, Value
from fakelowp.kernels.jit import bind, launch
from fakelowp.kernels.programs import ELEMENTS, Program, as_float, evaluate, item_size, name_of
from fakelowp.kernels.target import current_target
from fakelowp.kernels.threads import Work

PANEL_VECTORS = 2
_CACHE_BYTES = 2**18  # of panels, kept in the second-level cache while every row passes
_TERMS_AT_ONCE = 16  # so that a row-major and a column-major source are both read a cache line at a time


class Packed(NamedTuple):
    # Batch axes, panel, term, column within the panel. In bf16, the two vectors share each 32-bit word.
    panels: np.ndarray
    columns: int
    group: int  # the panels that are multiplied together
    fill: Work | None  # writes each matrix's groups, unless that is done

    @property
    def groups(self) -> int:
        return -(-self.panels.shape[-3] // self.group)

    def filled(self) -> "Packed":
        if self.fill:
            *batch, _, terms, width = self.panels.shape
            launch(self.fill, math.prod(batch) * self.groups, 16 * self.group * terms * width)
        return self._replace(fill=None)


def pack(program: Program, array: np.ndarray, batch_rank: int, result_dtype: str) -> Packed:
    """`array` has batch axes, then any number of axes of terms, then one of columns. Nothing is run yet."""
    width = PANEL_VECTORS * current_target().width
    batch, terms, columns = array.shape[:batch_rank], math.prod(array.shape[batch_rank:-1]), array.shape[-1]
    panel_count = -(-columns // width)
    panels = aligned_empty((*batch, panel_count, terms, width), result_dtype)
    group = max(min(_CACHE_BYTES // max(terms * width * panels.itemsize, 1), panel_count), 1)
    arguments = [
        *(array, offsets(array, range(batch_rank)), offsets(array, range(batch_rank, array.ndim - 1))),
        *(array.strides[-1], panels, terms, columns, panel_count, group),
    ]
    fill = bind(_generate, (program, name_of(array.dtype), result_dtype), arguments)
    return Packed(panels, columns, group, fill)


def _generate(e: Emitter, program: Program, dtype: str, result_dtype: str) -> None:
    source, batch_offsets, term_offsets, stride, panels, terms, columns, panel_count, group = e.arguments(9)
    element, vector_bytes = ELEMENTS[dtype], e.width * item_size(result_dtype)
    groups = (panel_count + group - 1) // group

    def some_terms(batch: Value, first: Value) -> None:
        matrix = source + e.word(batch_offsets, batch)

        def panel(index: Value) -> None:
            column, line_bytes = index * (PANEL_VECTORS * e.width), PANEL_VECTORS * vector_bytes
            destination = panels + (batch * panel_count + index) * terms * line_bytes
            contiguous = stride.equals(item_size(dtype)) & (column + PANEL_VECTORS * e.width <= columns)
            # Columns past the last repeat it; their results are thrown away.
            lanes = [(column + lane).at_most(columns - 1) * stride for lane in range(PANEL_VECTORS * e.width)]
            starts = range(0, len(lanes), e.width)

            def term(k: Value) -> None:
                row = matrix + e.word(term_offsets, k)
                stored = e.branch(
                    contiguous,
                    lambda: [e.load(row + lanes[at], element, e.width) for at in starts],
                    lambda: [
                        e.vector([e.load(row + x, element) for x in lanes[at : at + e.width]])
                        for at in starts
                    ],
                )
                rounded = [evaluate(e, program, [as_float(each, dtype)]) for each in stored]
                if result_dtype == "bfloat16":
                    rounded = [rounded[0].bits >> 16 | rounded[1].bits & -(2**16)]
                for at, each in enumerate(rounded):
                    e.store(destination + k * line_bytes + at * vector_bytes, each)

            e.loop(first, (first + _TERMS_AT_ONCE).at_most(terms), term)

        start, stop = ((end - batch * groups) * group for end in (e.start, e.stop))
        e.loop(start.at_least(0), stop.at_most(panel_count), panel)

    def one_matrix(batch: Value) -> None:
        e.loop(0, terms, partial(some_terms, batch), step=_TERMS_AT_ONCE)

    e.loop(e.start // groups, (e.stop + groups - 1) // groups, one_matrix)
