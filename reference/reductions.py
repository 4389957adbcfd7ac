"""The Reduce operators and CumSum."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from fakelowp.graph.shapes import axes_of, axis_of
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import average, total
from fakelowp.reference.unit import Unit, largest, operator


def over_axes(
    formula: Callable[..., Any],
    unit: Any,
    x: Any,
    axes: Any = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Any:
    """`formula` reduces each row of a matrix, which has one output's terms in row-major order."""
    named = [] if axes is None else axes_of(axes, len(x.shape))
    goes = [axis in named if named else not noop_with_empty_axes for axis in range(len(x.shape))]
    shape = [1 if gone else size for size, gone in zip(x.shape, goes, strict=True) if keepdims or not gone]
    terms = prod(size for size, gone in zip(x.shape, goes, strict=True) if gone)
    rows = x.transpose(sorted(range(len(goes)), key=goes.__getitem__)).reshape((prod(shape), terms))
    return formula(unit, rows).reshape(shape)


def _reduce(name: str, formula: Callable[[Unit, Array], Array]) -> None:
    operator(name)(partial(over_axes, lambda unit, rows: unit.result(formula(unit, rows))))


def _largest(unit: Unit, x: Array) -> Array:
    """For Glow, the first of two equal zeros."""
    return (
        x[np.arange(len(x)), x.argmax(axis=1)] if unit.arithmetic.maximum == "glow" and x.size else largest(x)
    )


def _log_sum_exp(unit: Unit, x: Array) -> Array:
    peak = largest(x)
    shift = np.where(np.isfinite(peak), peak, 0)
    return unit.add(unit.call(np.log, total(unit, unit.call(np.exp, unit.sub(x, shift[:, None])))), shift)


_reduce("ReduceSum", total)
_reduce("ReduceMean", average)
_reduce("ReduceMax", _largest)
_reduce("ReduceMin", lambda unit, x: -_largest(unit, -x))
_reduce("ReduceProd", lambda unit, x: reduce(unit.mul, x.T, np.ones(len(x), x.dtype)))
_reduce("ReduceSumSquare", lambda unit, x: total(unit, unit.mul(x, x)))
_reduce("ReduceL1", lambda unit, x: total(unit, np.abs(x)))
_reduce("ReduceL2", lambda unit, x: unit.sqrt(total(unit, unit.mul(x, x))))
_reduce("ReduceLogSum", lambda unit, x: unit.call(np.log, total(unit, x)))
_reduce("ReduceLogSumExp", _log_sum_exp)


@operator("CumSum")
def cumulative_sum(unit: Unit, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    along, direction = axis_of(axis.item(), x.ndim), -1 if reverse else 1
    terms = x.swapaxes(along, 0)[::direction]
    sums = [np.zeros(terms.shape[1:], x.dtype)]
    for term in terms:
        sums.append(unit.add(sums[-1], term, unit.arithmetic.for_sums))
    kept = np.stack(sums)[:-1] if exclusive else np.stack(sums)[1:]
    return unit.result(unit.step(kept))[::direction].swapaxes(along, 0)
