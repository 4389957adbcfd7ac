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
WRONG_SHAPE, LARGE_ERROR, LAST_BITS, NOT_FINITE = _BY_GRAVITY[:4]
_LAST_BITS = 3


def symptom(finding: Result) -> str:
    comparison = finding.comparison
    if finding.verdict != Verdict.WRONG_ANSWER or comparison is None:
        return f"{finding.verdict}: {complaint(finding)}"
    if comparison.problems:
        return _BY_GRAVITY[0]
    return _BY_GRAVITY[min(_gravity(tensor) for tensor in comparison.tensors.values() if not tensor.ok)]


def released_symptom(verdict: str, headline: str) -> str:
    """The sign that a failure with an error message has in files of version 1."""
    return f"{verdict}: {released_complaint(headline)}"


def _gravity(tensor: TensorComparison) -> int:
    if tensor.problem:
        return 0
    format = tensor.format
    actual, expected = (values[tensor.failed] for values in tensor.rounded)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if format is None:
        return 1 if tensor.absolute.max() > 1 else 2
    ordinary = finite & (np.maximum(np.abs(actual), np.abs(expected)) > format.smallest_normal)
    if ordinary.any():
        # Beside the tensor's largest value, since cancellation makes any error large beside its own.
        right = tensor.rounded[1]
        scale = np.abs(right[np.isfinite(right)]).max()
        with np.errstate(over="ignore"):
            error = np.abs(actual[ordinary] - expected[ordinary]).max()
        return 1 if error > scale * 2.0 ** min(_LAST_BITS - format.mantissa_bits, -1) else 2
    if not finite.all():
        return 3
    return 4 if (actual != expected).any() else 5
