"""The moves whose results are more than their inputs' intervals, moved."""

from dataclasses import replace

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import Array, Interval, also, choose, exactly, jumping
from fakelowp.comparison.bound.values import Value, all_certain, as_interval
from fakelowp.comparison.ulps import holds
from fakelowp.operators.movement.records import range_


@rule("Where")
def where(claim: Claim, condition: Value, *branches: Value) -> Interval | None:
    if not isinstance(condition, Interval):
        return None
    yes, no = map(as_interval, branches)
    y = also(choose(condition.lower > 0, yes, no), condition.upper > 0, yes)
    narrow = (condition.lower < condition.upper) & condition.narrow & yes.narrow & no.narrow

    def admits(answer: Array) -> Array:
        """Nothing between the branches is right, but storing has yet to move their ends a little."""
        near = [np.abs(answer - x.lower) <= (np.maximum(x.most, x.scale) + y.most) / 8 for x in (yes, no)]
        return ~narrow | ~np.isfinite(answer) | near[0] | near[1]

    return replace(jumping(y, narrow), admits=admits)


@rule("Range")
def counted(claim: Claim, *inputs: Value, **attributes: int) -> Interval | None:
    """A device may reach the elements by adding the step again and again."""
    if (arrays := all_certain(inputs)) is None:
        return None
    wide, y = claim.wide, exactly(range_(*arrays))
    if not holds(wide.rounding.format, np.concatenate([y.lower, y.lower - y.lower[:1]])):
        y = y.widened(np.expm1(2 * np.arange(y.lower.size) * np.log1p(wide.unit)) * (y.most + y.most[:1]))
    return claim.result.storing(y)
