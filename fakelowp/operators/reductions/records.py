"""Records of the Reduce operators and CumSum, and what they do with integers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fakelowp.operators.elementwise.records import divide
from fakelowp.records import Role, Trait, record


def _reduce(
    function: np.ufunc,
    term: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    axes: np.ndarray | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> np.ndarray:
    chosen = () if axes is None else tuple(axes.ravel().tolist())
    start = function.identity
    if start is None:
        low, high = (False, True) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        start = low if function is np.maximum else high
    axis = chosen if chosen or noop_with_empty_axes else None
    return function.reduce(term(x), axis, x.dtype, keepdims=bool(keepdims), initial=start)


def _mean(x: np.ndarray, axes: np.ndarray | None = None, **attributes: int) -> np.ndarray:
    total = np.asarray(_reduce(np.add, np.asarray, x.astype(np.int64), axes, **attributes))
    return divide(total, np.array(x.size // max(total.size, 1) or 1)).astype(x.dtype)


def _cumulative_sum(x: np.ndarray, axis: np.ndarray, *, exclusive: int, reverse: int) -> np.ndarray:
    along = int(axis.item())
    sums = np.cumsum(np.flip(x, along) if reverse else x, along, x.dtype)
    sums = np.flip(sums, along) if reverse else sums
    return sums - x if exclusive else sums


def _reduction(name: str, traits: Trait, exact: Callable[..., Any] | None = None, **facts: Any) -> Any:
    facts |= {"attributes": {"keepdims": 1, "noop_with_empty_axes": 0}, "roles": (Role.DATA, Role.INDEX)}
    return record(name, Trait.COMPUTES | Trait.REDUCES | traits, exact=exact, **facts)


_PLAIN = Trait.SUMS | Trait.PLAIN_SUM
_reduction("ReduceSum", _PLAIN, partial(_reduce, np.add, np.asarray))
_reduction("ReduceMean", _PLAIN, _mean)
_reduction("ReduceMax", Trait.NONE, partial(_reduce, np.maximum, np.asarray), more_knobs=("maximum",))
_reduction("ReduceMin", Trait.NONE, partial(_reduce, np.minimum, np.asarray), more_knobs=("maximum",))
_reduction("ReduceProd", Trait.NONE, partial(_reduce, np.multiply, np.asarray))
_reduction("ReduceSumSquare", Trait.SUMS, partial(_reduce, np.add, np.square))
_reduction("ReduceL1", _PLAIN, partial(_reduce, np.add, np.abs))
for _name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
    _reduction(_name, Trait.SUMS)
record(
    "CumSum",
    Trait.COMPUTES | _PLAIN,
    attributes={"exclusive": 0, "reverse": 0},
    roles=(Role.DATA, Role.INDEX),
    exact=_cumulative_sum,
)
