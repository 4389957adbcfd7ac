"""The results that a profile's measured table gives over an interval."""

from functools import lru_cache

import numpy as np

from fakelowp.comparison.bound.intervals import ANYTHING, NAN, Array, Interval, also, between
from fakelowp.profiles import Table
from fakelowp.profiles.tables import ENTRIES


@lru_cache(maxsize=4)
def _extremes(table: Table) -> tuple[Array, Array]:
    """The inputs in order, and for each k the maxima of (-result, result, is NaN) over runs of 2**k."""
    inputs = np.arange(ENTRIES, dtype=np.uint16).view(np.dtype(table.format.dtype)).astype(np.float32)
    order = np.argsort(inputs)[: np.count_nonzero(~np.isnan(inputs))]
    results = table.values[order]
    runs = [np.stack([-results, results, np.isnan(results)])]
    while 2 ** len(runs) <= len(order):
        runs.append(np.fmax(runs[-1], np.roll(runs[-1], -(2 ** (len(runs) - 1)), axis=1)))
    return inputs[order], np.stack(runs, axis=1)


def table_range(table: Table, x: Interval) -> Interval:
    (inputs, runs), x = _extremes(table), x.closed()
    first = np.searchsorted(inputs, x.lower).clip(max=len(inputs) - 1)
    count = np.maximum(np.searchsorted(inputs, x.upper, "right") - first, 1)
    level = np.frexp(count)[1] - 1
    below, above, nan = np.fmax(runs[:, level, first], runs[:, level, first + count - 2**level])
    return also(x.unless_empty(between(-below, above, NAN * (nan > 0))), x.nan, ANYTHING)
