"""Runs one node at a time for the walk."""

from collections.abc import Sequence
from zlib import crc32

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.walk import Call
from fakelowp.profiles import Rounding, Table
from fakelowp.profiles.formats import format_of
from fakelowp.reference import (  # noqa: F401 (importing a family registers its operators)
    activations,
    attention,
    convolution,
    elementwise,
    int8,
    normalisation,
    pooling,
    preparing,
    products,
    reductions,
    resize,
    sparse_lengths,
)
from fakelowp.reference.registry import OPERATORS, attributes_of
from fakelowp.reference.rounding import Array, stream_of
from fakelowp.reference.unit import Unit


class ReferenceEngine:
    """Its values are NumPy arrays."""

    def wrap(self, array: Array, constant: bool) -> Array:
        return array

    def unwrap(self, value: Array) -> Array:
        return value

    def share(self, value: Array) -> Array:
        return value

    def round(self, value: Array, rounding: Rounding, call: Call[Array]) -> Array:
        return _unit(call).round(value, rounding)

    def compute(self, call: Call[Array]) -> Sequence[Array]:
        unit, (function, as_stored) = _unit(call), OPERATORS[call.node.op]
        if call.arithmetic.table:
            return [_look_up(unit, call.arithmetic.table, call.inputs)]
        inputs = [
            x if x is None or position in as_stored or not format_of(x.dtype) else unit.input(x, position)
            for position, x in enumerate(call.inputs)
        ]
        results = function(unit, *inputs, **attributes_of(call.node))
        return [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]


def _unit(call: Call[Array]) -> Unit:
    stream = stream_of(call.arithmetic.seed, crc32(call.node.name.encode(errors="replace")))
    return Unit(call.arithmetic, stream, call.constant)


def _look_up(unit: Unit, table: Table, inputs: Sequence[Array | None]) -> Array:
    if len(inputs) != 1 or inputs[0] is None:
        raise Error("the profile has a table for it, but a table takes one input")
    x = unit.input(inputs[0])
    bits = np.where(np.isnan(x), np.nan, x).astype(table.format.dtype).view(np.uint16)
    return np.asarray(table.values[bits])
