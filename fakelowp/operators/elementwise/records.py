"""Records of the elementwise operators. On integers they are exact, and wrap around as C's do."""

from functools import partial, reduce
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.shapes import check_broadcast
from fakelowp.operators.logic.records import modulo
from fakelowp.records import Role, Trait, record


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounds toward zero."""
    return (a - modulo(a, b, fmod=1)) // b


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if exponent.dtype.kind not in "iu":
        return np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)
    result = np.power(base.astype(np.int64), np.abs(exponent.astype(np.int64)))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result).astype(base.dtype)


def _clip(x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> np.ndarray:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _check_limits(x: Any, *limits: Any) -> None:
    for limit in limits:
        if limit is not None and limit.size != 1:
            raise Error(f"a limit must be a scalar, not of shape {list(limit.shape)}")


def _broadcasting(name: str, traits: Trait = Trait.NONE, **facts: Any) -> Any:
    return record(name, Trait.COMPUTES | traits, check=check_broadcast, **facts)


# These round an operand that is broadcast in a way of its own.
_binary = partial(_broadcasting, unrounded=(0, 1), more_knobs=("broadcast_overflow",))
_binary("Add", Trait.FOLDS | Trait.ADDS, exact=lambda a, b: a + b)
_binary("Sub", Trait.FOLDS | Trait.ADDS, exact=lambda a, b: a - b)
_binary("Mul", Trait.FOLDS, exact=lambda a, b: a * b)
_binary("Div", Trait.FOLDS, exact=divide)
_broadcasting("Pow", roles=(Role.DATA, Role.PARAMETER), exact=_power)
_broadcasting("Sum", Trait.ADDS, recipe="sum", exact=lambda *inputs: reduce(np.add, inputs))
_broadcasting("Mean", Trait.ADDS, recipe="sum")
_broadcasting("Max", exact=lambda *inputs: reduce(np.maximum, inputs))
_broadcasting("Min", exact=lambda *inputs: reduce(np.minimum, inputs))
record("Clip", Trait.COMPUTES, check=_check_limits, exact=_clip)

UNARY = Trait.COMPUTES | Trait.UNARY
record("Neg", UNARY, exact=lambda x: -x)
record("Abs", UNARY, exact=lambda x: np.abs(x))
record("Sqrt", UNARY, more_knobs=("functions",))
record("Sign", UNARY, more_knobs=("functions",), exact=lambda x: np.sign(x))
FUNCTIONS: tuple[str, ...] = (
    "Exp",
    "Expm1",
    "Log",
    "Log1p",
    "Erf",
    "Sin",
    "Cos",
    "Tan",
    "Asin",
    "Acos",
    "Atan",
)
FUNCTIONS += ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")  # C's libm has each, in lower case
for _name in ("Floor", "Ceil", "Round", "Reciprocal", *FUNCTIONS):
    record(_name, UNARY)
