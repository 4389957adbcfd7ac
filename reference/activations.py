"""Activation functions, Logit and Softmax."""

import math

import numpy as np

from fakelowp.reference.elementwise import unary
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import accumulated, total
from fakelowp.reference.unit import Unit, erf, largest, maximum, minimum, operator


def relu(x: Array) -> Array:
    """Keeps -0 and NaN."""
    return np.where(x < 0, 0, x)


def _sigmoid(unit: Unit, x: Array) -> Array:
    return unit.div(1, unit.add(1, unit.call(np.exp, -x)))


def _log1p(unit: Unit, t: Array) -> Array:
    """log(1 + t). The quotient undoes the rounding of 1 + t, which would lose a small t."""
    u = unit.add(1, t)
    return np.where(u == 1, t, unit.mul(unit.call(np.log, u), unit.div(t, unit.sub(u, 1))))


def _softplus(unit: Unit, x: Array) -> Array:
    return unit.add(relu(x), _log1p(unit, unit.call(np.exp, -np.abs(x))))


def _ramp(unit: Unit, x: Array, alpha: float, beta: float) -> Array:
    return minimum(maximum(unit.add(unit.mul(alpha, x), beta), unit.wide(0)), unit.wide(1))


def _elu(unit: Unit, x: Array, alpha: float) -> Array:
    return np.where(x < 0, unit.mul(alpha, unit.sub(unit.call(np.exp, x), 1)), x)


unary("Relu", lambda unit, x: relu(x))
unary("Sigmoid", _sigmoid)
unary("Softsign", lambda unit, x: unit.div(x, unit.add(1, np.abs(x))))
unary("Mish", lambda unit, x: unit.mul(x, unit.call(np.tanh, _softplus(unit, x))))
unary("HardSwish", lambda unit, x: unit.mul(x, _ramp(unit, x, 1 / 6, 0.5)))


@operator("LeakyRelu")
def leaky_relu(unit: Unit, x: Array, *, alpha: float) -> Array:
    return unit.result(np.where(x < 0, unit.mul(alpha, x), x))


@operator("PRelu")
def prelu(unit: Unit, x: Array, slope: Array) -> Array:
    return unit.result(np.where(x < 0, unit.mul(slope, x), x))


@operator("Elu")
def elu(unit: Unit, x: Array, *, alpha: float) -> Array:
    return unit.result(_elu(unit, x, alpha))


@operator("Selu")
def selu(unit: Unit, x: Array, *, alpha: float, gamma: float) -> Array:
    return unit.result(unit.mul(gamma, _elu(unit, x, alpha)))


@operator("HardSigmoid")
def hard_sigmoid(unit: Unit, x: Array, *, alpha: float, beta: float) -> Array:
    return unit.result(_ramp(unit, x, alpha, beta))


@operator("Swish")
def swish(unit: Unit, x: Array, *, alpha: float) -> Array:
    R = unit.result
    if unit.arithmetic.swish == "glow":
        return R(R(1 / (1 + unit.wide_call(np.exp, -(alpha * x)))) * x)
    return R(unit.mul(x, _sigmoid(unit, unit.mul(alpha, x))))


@operator("Softplus")
def softplus(unit: Unit, x: Array) -> Array:
    if unit.arithmetic.functions == "glow":
        return unit.result(unit.wide_call(np.log, 1 + unit.wide_call(np.exp, x)))
    return unit.result(_softplus(unit, x))


@operator("Gelu")
def gelu(unit: Unit, x: Array, *, approximate: str) -> Array:
    if unit.arithmetic.functions == "glow":
        R = unit.result
        u = R(R(x + R(R(x * R(x * x)) * R(unit.wide(0.044715)))) * R(unit.wide(math.sqrt(2 / math.pi))))
        return R(R(R(0.5) * R(R(unit.wide_call(np.tanh, u)) + 1)) * x)
    if approximate == "none":
        odd = unit.call(erf, unit.mul(x, math.sqrt(0.5)))
    else:
        cubic = unit.add(x, unit.mul(0.044715, unit.mul(unit.mul(x, x), x)))
        odd = unit.call(np.tanh, unit.mul(math.sqrt(2 / math.pi), cubic))
    return unit.result(unit.mul(unit.mul(0.5, x), unit.add(1, odd)))


def _clamped(x: Array, low: Array, high: Array) -> Array:
    return np.where(x > high, high, np.where(x < low, low, x))


@operator("Logit")
def logit(unit: Unit, x: Array, *, epsilon: float) -> Array:
    R, H, eps = unit.result, unit.unclipped, unit.wide(epsilon)
    if unit.arithmetic.logit == "nnpi":
        c = _clamped(x, H(eps), H(1 - eps))
        eps64 = np.float64(eps)
        odds = np.select(
            [(c < 0) | (c > 1), c < eps, x >= 1 - eps],
            [np.float64(np.nan), eps64 / (1 - eps64), (1 - eps64) / eps64],
            c / (1 - c),
        )
        return H(unit.wide_call(np.log, odds))
    if unit.arithmetic.logit == "glow":
        c = _clamped(x, R(eps), R(1 - eps))
        return R(unit.wide_call(np.log, R(c / R(1 - c))))
    c = _clamped(x, unit.scalar(epsilon), unit.sub(1, epsilon))
    return R(unit.call(np.log, unit.div(c, unit.sub(1, c))))


@operator("Softmax")
def softmax(unit: Unit, x: Array, *, axis: int) -> Array:
    rows = x.swapaxes(axis, -1)
    peak = largest(rows)[..., None]
    if unit.arithmetic.softmax == "glow":
        e = unit.wide_call(np.exp, rows - peak)
        y = unit.result(e) / unit.wide(accumulated(unit, e))[..., None]
    else:
        e = unit.call(np.exp, unit.sub(rows, peak))
        y = unit.div(e, total(unit, e)[..., None])
    return unit.result(y).swapaxes(axis, -1)


@operator("LogSoftmax")
def log_softmax(unit: Unit, x: Array, *, axis: int) -> Array:
    rows = x.swapaxes(axis, -1)
    shifted = unit.sub(rows, largest(rows)[..., None])
    at_peak = shifted == 0
    others = total(unit, np.where(at_peak, 0, unit.call(np.exp, shifted)))
    log_sum = _log1p(unit, unit.add(others, unit.sub(total(unit, at_peak.astype(x.dtype)), 1)))
    return unit.result(unit.sub(shifted, log_sum[..., None])).swapaxes(axis, -1)
