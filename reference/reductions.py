"""The Reduce operators and CumSum."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from fakelowp.graph.layouts.axes import axis_of, reduction
from fakelowp.reference.registry import operator
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import average, total
from fakelowp.reference.unit import Unit, largest


def _reduce(name: str, formula: Callable[[Unit, Array], Array]) -> None:
    """`formula` reduces each row of a matrix."""

    @operator(name)
    def reduced(unit: Unit, x: Array, axes: Array | None = None, **attributes: int) -> Array:
        layout = reduction(x.shape, axes, **attributes)
        rows = x.transpose(layout.order).reshape(layout.rows, layout.terms)
        return unit.result(formula(unit, rows)).reshape(layout.shape)


def _log_sum_exp(unit: Unit, x: Array) -> Array:
    peak = largest(x)
    shift = np.where(np.isfinite(peak), peak, 0)
    return unit.add(unit.call(np.log, total(unit, unit.call(np.exp, unit.sub(x, shift[:, None])))), shift)


_reduce("ReduceSum", total)
_reduce("ReduceMean", average)
_reduce("ReduceMax", lambda unit, x: largest(x))
_reduce("ReduceMin", lambda unit, x: -largest(-x))
_reduce("ReduceProd", lambda unit, x: reduce(unit.mul, x.T, np.ones(len(x), x.dtype)))
_reduce("ReduceSumSquare", lambda unit, x: total(unit, unit.mul(x, x)))
_reduce("ReduceL1", lambda unit, x: total(unit, np.abs(x)))
_reduce("ReduceL2", lambda unit, x: unit.sqrt(total(unit, unit.mul(x, x))))
_reduce("ReduceLogSum", lambda unit, x: unit.call(np.log, total(unit, x)))
_reduce("ReduceLogSumExp", _log_sum_exp)


@operator("CumSum")
def cumulative_sum(unit: Unit, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    along, direction = axis_of(axis.item(), x.ndim), -1 if reverse else 1
    terms = x.swapaxes(along, 0)[::direction]
    sums = [np.zeros(terms.shape[1:], x.dtype)]
    for term in terms:
        sums.append(unit.add(sums[-1], term, unit.arithmetic.for_sums))
    kept = np.stack(sums)[:-1] if exclusive else np.stack(sums)[1:]
    return unit.result(unit.step(kept))[::direction].swapaxes(along, 0)
