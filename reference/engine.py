"""The reference as an engine, which runs a plan one whole operator at a time."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.execution import Engine, Observer
from fakelowp.graph.plan import Step
from fakelowp.profiles import Rounding, Table
from fakelowp.reference import (  # noqa: F401 (importing a family registers its operators)
    activations,
    attention,
    convolution,
    elementwise,
    embeddings,
    int8,
    normalisation,
    pooling,
    preparing,
    products,
    reductions,
    resize,
)
from fakelowp.reference.rounding import Array, stream_of
from fakelowp.reference.unit import FORMULAS, Unit


class ReferenceEngine(Engine[Array]):
    """Its values are NumPy arrays."""

    def load(self, array: Array, constant: bool) -> Array:
        return array

    def array(self, value: Array) -> Array:
        return value

    def round(self, value: Array, rounding: Rounding, step: Step) -> Array:
        return _unit(step).round(value, rounding)

    def compute(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Array]:
        unit = _unit(step)
        if step.arithmetic.table:
            return [_look_up(unit, step.arithmetic.table, inputs)]
        rounded = [unit.round(x, how) if how else x for x, how in zip(inputs, step.reads, strict=True)]
        results = FORMULAS[step.node.op](unit, *rounded, **step.attributes)
        return [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]


def _unit(step: Step) -> Unit:
    stream = stream_of(step.arithmetic.seed, crc32(step.node.name.encode(errors="replace")))
    return Unit(step.arithmetic, stream, [bool(slot and slot.constant) for slot in step.inputs])


def _look_up(unit: Unit, table: Table, inputs: Sequence[Array | None]) -> Array:
    if len(inputs) != 1 or inputs[0] is None:
        raise Error("the profile has a table for it, but a table takes one input")
    x = unit.input(inputs[0])
    bits = np.where(np.isnan(x), np.nan, x).astype(table.format.dtype).view(np.uint16)
    return np.asarray(table.values[bits])
