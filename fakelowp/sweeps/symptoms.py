"""A first, cheap guess at which failures belong together."""

import numpy as np

from fakelowp.checking import Result, Verdict
from fakelowp.comparison.tensor import TensorComparison
from fakelowp.sweeps.complaints import complaint, released_complaint

# The gravest symptom among a case's outputs is the one that names it.
_BY_GRAVITY = (
    "wrong shape or type",
    "large error",
    "last bits",
    "NaN or infinity",
    "subnormals",
    "sign of zero",
)
WRONG_SHAPE, LARGE_ERROR, LAST_BITS, NOT_FINITE, _SUBNORMALS, _SIGN_OF_ZERO = _BY_GRAVITY
_FEW_BITS = 3


def symptom(finding: Result) -> str:
    comparison = finding.comparison
    if finding.verdict != Verdict.WRONG_ANSWER or comparison is None:
        return f"{finding.verdict}: {complaint(finding)}"
    if comparison.problems:
        return WRONG_SHAPE
    return min((_symptom_of(x) for x in comparison.tensors.values() if not x.ok), key=_BY_GRAVITY.index)


def released_symptom(verdict: str, headline: str) -> str:
    """The sign that a failure with an error message has in files of version 1."""
    return f"{verdict}: {released_complaint(headline)}"


def _symptom_of(tensor: TensorComparison) -> str:
    if tensor.problem:
        return WRONG_SHAPE
    format = tensor.format
    actual, expected = (values[tensor.failed] for values in tensor.rounded)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if format is None:
        return LARGE_ERROR if tensor.absolute.max() > 1 else LAST_BITS
    ordinary = finite & (np.maximum(np.abs(actual), np.abs(expected)) > format.smallest_normal)
    if ordinary.any():
        # Beside the tensor's largest value, since cancellation makes any error large beside its own.
        right = tensor.rounded[1]
        scale = np.abs(right[np.isfinite(right)]).max()
        with np.errstate(over="ignore"):
            error = np.abs(actual[ordinary] - expected[ordinary]).max()
        return LARGE_ERROR if error > scale * 2.0 ** min(_FEW_BITS - format.mantissa_bits, -1) else LAST_BITS
    if not finite.all():
        return NOT_FINITE
    return _SUBNORMALS if (actual != expected).any() else _SIGN_OF_ZERO
