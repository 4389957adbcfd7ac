"""Arithmetic on single elements."""

from collections.abc import Callable
from functools import partial, reduce

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply, literal
from fakelowp.graph.shapes import broadcast_shape
from fakelowp.operators.elementwise.records import FUNCTIONS


def _binary(operation: Callable[..., Tensor], s: Steps, a: Tensor, b: Tensor) -> Tensor:
    shape = a.shape if a.shape == b.shape else broadcast_shape(a.shape, b.shape)
    y = s.result(operation(s, s.input(a, a.shape != shape), s.input(b, b.shape != shape)))
    return s.named("square", y) if a is b and operation is Steps.mul else y


def _sign(s: Steps, x: Tensor) -> Tensor:
    neither = ZERO if s.arithmetic.functions == "glow" else x
    return s.where_less(x, ZERO, literal(-1), s.where_less(ZERO, x, ONE, neither))


def _root(s: Steps, x: Tensor) -> Tensor:
    return s.function("pow", x, literal(0.5)) if s.arithmetic.functions == "glow" else s.sqrt(x)


def lower_unary(formulas: dict[str, Callable[[Steps, Tensor], Tensor]]) -> None:
    """Registers operators with one input and no attributes."""
    for name, formula in formulas.items():
        lowers(name)(partial(lambda formula, s, x: s.result(formula(s, x)), formula))


for _name, _operation in {"Add": Steps.add, "Sub": Steps.sub, "Mul": Steps.mul, "Div": Steps.div}.items():
    lowers(_name)(partial(_binary, _operation))

lower_unary(
    {
        "Neg": lambda s, x: apply("negate", x),
        "Abs": lambda s, x: apply("absolute", x),
        "Sign": _sign,
        "Floor": lambda s, x: apply("floor", x),
        "Ceil": lambda s, x: apply("ceiling", x),
        "Round": lambda s, x: apply("half_even", x),
        "Reciprocal": lambda s, x: s.div(1, x),
        "Sqrt": _root,
    }
)
for _name in FUNCTIONS:
    lowers(_name)(partial(lambda function, s, x: s.result(s.function(function, x)), _name.lower()))


@lowers("Pow")
def power(s: Steps, x: Tensor, y: Tensor) -> Tensor:
    if y.size != 1 or y.ndim > x.ndim or y.array().item() != 2:
        return s.result(s.function("pow", x, s.wide.step(y)))
    is_exact = x.format and x.format.is_narrow  # and then pow gives the same, far more slowly
    return s.named("square", s.result(s.step(s.wide.mul(x, x)) if is_exact else s.function("pow", x, 2)))


@lowers("Sum")
def sum_(s: Steps, *inputs: Tensor) -> Tensor:
    recipe = s.arithmetic.sum
    if recipe == "nnpi":
        return reduce(s.narrowed.add, inputs, ZERO)
    if recipe == "glow" and len(inputs) > 2:
        return s.result(reduce(s.unclipped.add, inputs, ZERO))
    return s.result(reduce(s.wide.add if recipe == "glow" else s.add, inputs))


@lowers("Mean")
def mean(s: Steps, *inputs: Tensor) -> Tensor:
    if s.arithmetic.sum == "glow":
        return s.narrowed.div(s.named("sum", s.result(reduce(s.unclipped.add, inputs, ZERO))), len(inputs))
    return s.result(s.div(s.named("sum", reduce(s.add, inputs)), len(inputs)))


@lowers("Max")
def max_(s: Steps, *inputs: Tensor) -> Tensor:
    return s.result(reduce(partial(apply, "maximum"), inputs))


@lowers("Min")
def min_(s: Steps, *inputs: Tensor) -> Tensor:
    return s.result(reduce(partial(apply, "minimum"), inputs))


@lowers("Clip")
def clip(s: Steps, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for primitive, limit in (("maximum", low), ("minimum", high)):
        x = apply(primitive, x, limit.reshape(())) if limit else x
    return s.result(x)
