"""Activation functions, Logit and Softmax."""

import math

from fakelowp.emulator.steps import Operand, Steps, lowers
from fakelowp.emulator.sums import largest, total
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply, literal
from fakelowp.operators.elementwise.lowering import lower_unary


def _exp_of_negative(s: Steps, x: Tensor) -> Tensor:
    return s.named("exp", s.function("exp", apply("negate", x)))


def _sigmoid(s: Steps, x: Tensor) -> Tensor:
    return s.div(1, s.add(1, _exp_of_negative(s, x)))


def _log_of_one_plus(s: Steps, t: Tensor) -> Tensor:
    u = s.add(1, t)
    return apply("select", apply("equal", u, ONE), t, s.mul(s.function("log", u), s.div(t, s.sub(u, 1))))


def _softplus(s: Steps, x: Tensor) -> Tensor:
    return s.add(s.relu(x), _log_of_one_plus(s, _exp_of_negative(s, apply("absolute", x)).computed()))


def _hard_sigmoid(s: Steps, x: Tensor, alpha: float, beta: float) -> Tensor:
    return apply("minimum", apply("maximum", s.add(s.mul(alpha, x), beta), ZERO), ONE)


def _leaky(s: Steps, x: Tensor, slope: Operand, negative: Tensor) -> Tensor:
    return s.where_less(x, ZERO, s.mul(slope, negative), x)


def _elu(s: Steps, x: Tensor, alpha: float) -> Tensor:
    return _leaky(s, x, alpha, s.sub(s.function("exp", x), 1))


lower_unary(
    {
        "Relu": Steps.relu,
        "Sigmoid": _sigmoid,
        "Softsign": lambda s, x: s.div(x, s.add(1, apply("absolute", x))),
        "Mish": lambda s, x: s.mul(x, s.function("tanh", s.named("softplus", _softplus(s, x)))),
        "HardSwish": lambda s, x: s.mul(x, _hard_sigmoid(s, x, 1 / 6, 0.5)),
    }
)


@lowers("LeakyRelu")
def leaky_relu(s: Steps, x: Tensor, *, alpha: float) -> Tensor:
    return s.result(_leaky(s, x, alpha, x))


@lowers("PRelu")
def prelu(s: Steps, x: Tensor, slope: Tensor) -> Tensor:
    return s.result(_leaky(s, x, slope, x))


@lowers("Elu")
def elu(s: Steps, x: Tensor, *, alpha: float) -> Tensor:
    return s.result(_elu(s, x, alpha))


@lowers("Selu")
def selu(s: Steps, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return s.result(s.mul(gamma, _elu(s, x, alpha)))


@lowers("HardSigmoid")
def hard_sigmoid(s: Steps, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return s.result(_hard_sigmoid(s, x, alpha, beta))


@lowers("Swish")
def swish(s: Steps, x: Tensor, *, alpha: float) -> Tensor:
    if s.arithmetic.swish == "glow":
        return s.narrowed.mul(s.named("sigmoid", s.result(_sigmoid(s.wide, s.wide.mul(alpha, x)))), x)
    return s.result(s.mul(x, s.named("sigmoid", _sigmoid(s, s.mul(alpha, x)))))


@lowers("Softplus")
def softplus(s: Steps, x: Tensor) -> Tensor:
    if s.arithmetic.functions == "glow":
        return s.narrowed.function("log", s.wide.add(1, s.named("exp", s.wide.function("exp", x))))
    return s.result(_softplus(s, x))


@lowers("Gelu")
def gelu(s: Steps, x: Tensor, *, approximate: str) -> Tensor:
    as_glow = s.arithmetic.functions == "glow"
    s = s.narrowed if as_glow else s
    if approximate == "none" and not as_glow:
        gate = s.function("erf", s.mul(x, math.sqrt(0.5)))
    else:
        cube = s.named("cube", s.mul(s.mul(x, x), x))
        gate = s.function("tanh", s.mul(math.sqrt(2 / math.pi), s.add(x, s.mul(0.044715, cube))))
    first, last = (s.add(1, gate), x) if as_glow else (x, s.add(1, gate))
    return s.result(s.mul(s.mul(0.5, first), last))


def _between(s: Steps, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return s.where_less(high, x, high, s.where_less(x, low, low, x))


@lowers("Logit")
def logit(s: Steps, x: Tensor, *, epsilon: float) -> Tensor:
    if s.arithmetic.logit == "nnpi":
        return _nnpi_logit(s, x, s.wide.number(epsilon))
    if s.arithmetic.logit == "glow":
        s = s.narrowed
        clamped = _between(s, x, s.number(epsilon), s.sub(ONE, s.wide.number(epsilon)))
        complement = s.sub(ONE, clamped)
    else:
        clamped = _between(s, x, s.number(epsilon), s.sub(1, epsilon))
        complement = s.sub(1, clamped)
    return s.result(s.function("log", s.named("odds", s.div(clamped, complement))))


def _nnpi_logit(s: Steps, x: Tensor, epsilon: Tensor) -> Tensor:
    wide, double, upper = s.wide, s.in_float64, s.wide.sub(ONE, epsilon)
    clamped = _between(s, x, s.unclipped.step(epsilon), s.unclipped.step(upper))
    rest = double.sub(ONE, epsilon)
    odds = wide.div(clamped, wide.sub(ONE, clamped))
    odds = apply("select", apply("less_or_equal", upper, x), double.div(rest, epsilon).computed(), odds)
    odds = s.where_less(clamped, epsilon, double.div(epsilon, rest).computed(), odds)
    outside = apply("either", apply("less", clamped, ZERO), apply("less", ONE, clamped))
    return s.unclipped.function("log", apply("select", outside, literal(math.nan), odds))


def _shifted(s: Steps, x: Tensor, axes: list[int]) -> Tensor:
    return s.named("shifted", s.sub(x, largest(s, x, axes)))


@lowers("Softmax")
def softmax(s: Steps, x: Tensor, *, axis: int) -> Tensor:
    axes, as_glow = [axis % x.ndim], s.arithmetic.softmax == "glow"
    s = s.wide if as_glow else s
    exp = s.named("exp", s.function("exp", _shifted(s, x, axes)))
    denominator = s.kept("sum", total(s, exp, axes))
    return s.result(s.div(s.result(exp) if as_glow else exp, denominator))


@lowers("LogSoftmax")
def log_softmax(s: Steps, x: Tensor, *, axis: int) -> Tensor:
    axes = [axis % x.ndim]
    shifted = _shifted(s, x, axes)
    at_peak = apply("equal", shifted, ZERO)
    others = s.named("sum", total(s, apply("select", at_peak, ZERO, s.function("exp", shifted)), axes))
    peaks = total(s, apply("select", at_peak, ONE, ZERO), axes)
    return s.result(s.sub(shifted, s.kept("log_sum", _log_of_one_plus(s, s.add(others, s.sub(peaks, 1))))))
