"""Arithmetic on single elements."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from fakelowp.reference.rounding import Array
from fakelowp.reference.unit import Unit, erf, maximum, minimum, operator


def _binary(name: str, step: Callable[[Unit, Array, Array], Array]) -> None:
    @operator(name)
    def binary(unit: Unit, a: Array, b: Array) -> Array:
        shape = np.broadcast_shapes(a.shape, b.shape)
        return unit.result(step(unit, unit.input(a, 0, a.shape != shape), unit.input(b, 1, b.shape != shape)))


def unary(name: str, formula: Callable[[Unit, Array], Array]) -> None:
    """Registers R(formula(I(x))) as an operator without attributes."""
    operator(name)(lambda unit, x: unit.result(formula(unit, x)))


_binary("Add", lambda unit, a, b: unit.add(a, b))
_binary("Sub", Unit.sub)
_binary("Mul", Unit.mul)
_binary("Div", Unit.div)

unary("Neg", lambda unit, x: -x)
unary("Abs", lambda unit, x: np.abs(x))
unary("Floor", lambda unit, x: np.floor(x))
unary("Ceil", lambda unit, x: np.ceil(x))
unary("Round", lambda unit, x: np.rint(x))
unary("Reciprocal", lambda unit, x: unit.div(1, x))

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {"Erf": erf, "Tanh": np.tanh}
_FUNCTIONS |= {"Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p}
_FUNCTIONS |= {"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.asin, "Acos": np.acos, "Atan": np.atan}
_FUNCTIONS |= {"Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.asinh, "Acosh": np.acosh, "Atanh": np.atanh}
for _name, _function in _FUNCTIONS.items():
    unary(_name, partial(lambda function, unit, x: unit.call(function, x), _function))


@operator("Sign")
def sign(unit: Unit, x: Array) -> Array:
    return unit.result(np.where(np.abs(x) > 0, np.sign(x), 0 if unit.arithmetic.functions == "glow" else x))


@operator("Sqrt")
def root(unit: Unit, x: Array) -> Array:
    return (
        power(unit, x, unit.wide(0.5)) if unit.arithmetic.functions == "glow" else unit.result(unit.sqrt(x))
    )


@operator("Pow")
def power(unit: Unit, x: Array, y: Array) -> Array:
    # For an exponent of 0.5 NumPy may take a square root, which differs from pow at -0 and -inf.
    base = np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), x)
    return unit.result(unit.call(np.power, base, unit.wide(y)))


@operator("Sum")
def sum_(unit: Unit, *inputs: Array) -> Array:
    R, H, recipe = unit.result, unit.unclipped, unit.arithmetic.sum
    if recipe == "nnpi":
        return R(reduce(lambda s, x: x + R(s), inputs, unit.wide(0)))
    if recipe == "glow" and len(inputs) > 2:
        return R(reduce(lambda s, x: H(s + x), inputs, unit.wide(0)))
    return R(reduce(np.add if recipe == "glow" else unit.add, inputs))


@operator("Mean")
def mean(unit: Unit, *inputs: Array) -> Array:
    if unit.arithmetic.sum == "glow":
        R, H = unit.result, unit.unclipped
        return R(R(reduce(lambda s, x: H(s + x), inputs, unit.wide(0))) / R(len(inputs)))
    return unit.result(unit.div(reduce(unit.add, inputs), len(inputs)))


@operator("Max")
def max_(unit: Unit, *inputs: Array) -> Array:
    return unit.result(reduce(maximum, inputs))


@operator("Min")
def min_(unit: Unit, *inputs: Array) -> Array:
    return unit.result(reduce(minimum, inputs))


@operator("Clip")
def clip(unit: Unit, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    for limit, choose in ((low, maximum), (high, minimum)):
        if limit is not None:
            x = choose(x, limit.reshape(()))
    return unit.result(x)
