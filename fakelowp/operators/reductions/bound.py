"""Rules for the Reduce operators and CumSum."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    ONE,
    Array,
    Interval,
    also,
    between,
    exactly,
    largest,
    squared,
)
from fakelowp.comparison.bound.sums import average, plain, summed, terms_of, total
from fakelowp.operators.activations.bound import below_peak
from fakelowp.operators.elementwise.bound import log, root
from fakelowp.reference.reductions import over_axes


def _reduce(name: str, of_rows: Callable[[Claim, Interval], Interval]) -> None:
    rule(name)(partial(over_axes, of_rows))


def _sum_of_squares(claim: Claim, x: Interval) -> Interval:
    return total(claim, claim.step(squared(x)))


def _product(claim: Claim, x: Interval) -> Interval:
    """In some order, the factors above 1 come first; in another, those below."""
    x, count = x.closed(), x.shape[-1]
    y = exactly(np.ones(x.shape[0]))
    for column in range(count):
        y = y * x[:, column]
    precision = claim.step
    highest = np.maximum(x.most, 1).prod(axis=-1) * (1 + precision.unit) ** count
    y = precision(y, count).widened(np.where(y.most > 0, count * precision.tiny * highest, 0))
    return also(y, (highest > precision.largest) & (count > 1), ANYTHING)


def _log_sum_exp(claim: Claim, x: Interval) -> Interval:
    peak = largest(x)
    y = claim.step(claim.step(log(claim, below_peak(claim, x)[2][:, 0])) + peak)
    # Subtracting an infinite maximum gives NaN, but a careful device returns that maximum.
    return also(y, np.isinf(peak.most), between(peak.lower, peak.upper + np.log(max(x.shape[-1], 1))))


_reduce("ReduceSum", total)
_reduce("ReduceMean", average)
_reduce("ReduceMax", lambda claim, x: largest(x))
_reduce("ReduceMin", lambda claim, x: -largest(-x))
_reduce("ReduceProd", _product)
_reduce("ReduceSumSquare", _sum_of_squares)
_reduce("ReduceL1", lambda claim, x: total(claim, abs(x)))
_reduce("ReduceL2", lambda claim, x: claim.wide(root(claim.step(_sum_of_squares(claim, x))), 2))
_reduce("ReduceLogSum", lambda claim, x: log(claim, claim.step(total(claim, x))))
_reduce("ReduceLogSumExp", _log_sum_exp)


@rule("CumSum")
def cumulative_sum(claim: Claim, x: Interval, axis: Array, exclusive: int, reverse: int) -> Interval:
    direction = -1 if reverse else 1

    def running(a: Array, b: Array) -> Array:
        terms = (a * b).swapaxes(axis.item(), 0)[::direction]
        sums = np.cumsum(np.concatenate([np.zeros((1, *terms.shape[1:])), terms]), axis=0)
        return (sums[:-1] if exclusive else sums[1:])[::direction].swapaxes(axis.item(), 0)

    return claim.inner(summed(plain(claim), terms_of(plain(claim), x, ONE, running)))
