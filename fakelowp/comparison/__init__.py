"""Two sets of outputs and a criterion give a verdict with figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fakelowp.comparison.criteria import CLAIMS, Criterion, parse_criterion
from fakelowp.comparison.result import Comparison
from fakelowp.comparison.tensor import Source
from fakelowp.deadlines import outside_deadline
from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.profiles import parse_format
from fakelowp.profiles.formats import format_of

__all__ = ["Comparison", "Criterion", "compare", "parse_criterion"]


@outside_deadline
@default_flags
def compare(actual: Any, expected: Any, criterion: str = "exact", *, format: str | None = None) -> Comparison:
    """Compares two arrays, or two dicts of them, under `exact`, `ulp:N` or `allclose:RTOL,ATOL`.

    Any NaN equals any NaN and nothing else. Shapes and dtypes must be equal. ULPs are those of the
    dtype, or of `format` if the values are all of that format, as fp16 results in a float32 array are.
    """
    parsed = parse_criterion(criterion)
    if parsed.kind in CLAIMS:
        raise Error(
            f"the criterion {parsed.kind} needs the graph and its inputs, so use fakelowp.assert_close"
        )
    if isinstance(actual, Mapping) != isinstance(expected, Mapping):
        raise Error("compare takes two arrays or two dicts of arrays, not one of each")
    if isinstance(expected, Mapping) and not actual and not expected:
        raise Error("both dicts are empty, so there is nothing to compare")
    source = Source(format=parse_format(format) if format else None)
    return Comparison.of(_named(actual, "actual"), _named(expected, "expected"), parsed, (source, source))


def _named(given: Any, side: str) -> dict[str, np.ndarray]:
    items = given.items() if isinstance(given, Mapping) else [("", given)]
    return {str(name): _numbers(value, f"{side}[{name!r}]" if name else side) for name, value in items}


def _numbers(value: Any, what: str) -> np.ndarray:
    from fakelowp.frontends.feeds import as_array

    array = as_array(value, what)
    if array.dtype.kind not in "biu" and not format_of(array.dtype):
        raise Error(f"{what} has the dtype {array.dtype}; only real numbers can be compared")
    return array
