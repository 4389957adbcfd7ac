"""Rules for activations. Each is its textbook formula, with room for the usual rearrangements."""

import math
from dataclasses import replace

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import (
    NOTHING,
    ONE,
    ZERO,
    Array,
    Interval,
    also,
    between,
    choose,
    exactly,
    hull,
    largest,
    maximum,
    minimum,
    rising,
)
from fakelowp.comparison.bound.sums import total
from fakelowp.operators.elementwise.bound import error_function, exp, log, tanh

# Libraries clamp the argument of an fp32 exponential to less than this.
_EXP_RANGE = 128


def _by_sign(x: Interval, below_zero: Interval) -> Interval:
    """`below_zero` where x is negative, and x elsewhere."""
    x = x.closed()
    above = choose(x.upper >= 0, x.limited(0, np.inf), NOTHING)
    return also(above, x.lower < 0, below_zero).flagged(x.flags)


@rule("PRelu")
def prelu(claim: Claim, x: Interval, slope: Interval) -> Interval:
    scaled = claim.wide(x.limited(-np.inf, 0) * slope)
    y = also(_by_sign(x, scaled), x.has_zero, scaled)
    return also(y, slope.has_zero, maximum(x, ZERO))


@rule("Elu")
def elu(claim: Claim, x: Interval, alpha: float) -> Interval:
    below = claim.step(exp(claim, x.limited(-np.inf, 0)), 2) - ONE
    return _by_sign(x, claim.step(claim.scalar(alpha) * below, 2))


@rule("Sigmoid")
def sigmoid(claim: Claim, x: Interval) -> Interval:
    y = claim.step(ONE / (ONE + claim.step(exp(claim, -x))), 3)
    return y.widened(4 * claim.wide.unit)  # libraries also work it out as (1 + tanh(x / 2)) / 2


@rule("HardSigmoid")
def hard_sigmoid(claim: Claim, x: Interval, alpha: float, beta: float) -> Interval:
    ramp = claim.step(claim.step(claim.scalar(alpha) * x) + claim.scalar(beta), 2)
    return also(ramp.limited(0, 1), ramp.nan, between(0, 1))


@rule("Swish")
def swish(claim: Claim, x: Interval, alpha: float = 1.0) -> Interval:
    return claim.step(x * sigmoid(claim, x if alpha == 1 else claim.step(claim.scalar(alpha) * x)))


@rule("Softplus")
def softplus(claim: Claim, x: Interval) -> Interval:
    """As log(1 + t), which loses a small t, or after taking a multiple of log(2) out of x."""
    y = claim.step(claim.library(rising(lambda end: np.logaddexp(end, 0), x)), 4)
    if claim.recipe == "glow":
        y = also(y, x.upper > np.log(claim.wide.largest) - 1, exactly(np.inf))
    return y.widened(2 * claim.step.unit + 2 * claim.wide.unit * np.minimum(x.most, _EXP_RANGE))


@rule("Gelu")
def gelu(claim: Claim, x: Interval, approximate: str) -> Interval:
    if approximate == "tanh" or claim.recipe == "glow":
        cubic = x + claim.step(claim.scalar(0.044715) * claim.step(rising(lambda end: end**3, x), 2))
        odd = tanh(claim, claim.step(claim.scalar(math.sqrt(2 / math.pi)) * cubic, 2))
    else:
        odd = error_function(claim, claim.step(x * claim.scalar(math.sqrt(0.5))))
    return claim.step(claim.step(exactly(0.5) * x) * (ONE + claim.step(odd)), 3)


@rule("Logit")
def logit(claim: Claim, x: Interval, epsilon: float) -> Interval:
    high = claim.step(ONE - claim.scalar(epsilon)).limited(-np.inf, 1)
    c = minimum(maximum(x, claim.scalar(epsilon)), high)
    c = also(c, x.nan, high)
    return log(claim, claim.step(c / claim.step(ONE - c), 2))


rule("Relu")(lambda claim, x: maximum(x, ZERO))
rule("LeakyRelu")(lambda claim, x, alpha: prelu(claim, x, claim.scalar(alpha)))
rule("Selu")(lambda claim, x, alpha, gamma: claim.step(claim.scalar(gamma) * elu(claim, x, alpha)))
rule("HardSwish")(lambda claim, x: claim.step(x * hard_sigmoid(claim, x, 1 / 6, 0.5), 2))
rule("Softsign")(lambda claim, x: claim.step(x / claim.step(ONE + abs(x)), 2))
rule("Mish")(lambda claim, x: claim.step(x * claim.step(tanh(claim, softplus(claim, x)))))


def below_peak(claim: Claim, x: Interval) -> tuple[Interval, Interval, Interval]:
    """Along the last axis: the differences from the maximum, their exponentials, and the sum of those."""
    shifted = claim.step(x - largest(x)[..., None]).limited(-np.inf, 0)
    e = claim.step(exp(claim, shifted))
    sums = claim.step.unbounded(total(claim, e))
    # The maximum's own term is 1.
    return shifted, e, sums.limited(1 - 4 * claim.step.unit, np.inf)[..., None]


@rule("Softmax")
def softmax(claim: Claim, x: Interval, axis: int = -1) -> Interval:
    _, e, sums = below_peak(claim, x.swapaxes(axis, -1))
    y = hull(e / sums, e * claim.inner(ONE / sums))
    y = claim.step(y.limited(0, 1), 2).swapaxes(axis, -1)
    # The largest probability is at least 1/n, so a row has one above zero unless that much underflows.
    may_vanish = y.nan.any(axis, keepdims=True) | (16 * x.shape[axis] * claim.result.tiny > 1)

    def admits(answer: Array) -> Array:
        return may_vanish | (answer != 0).any(axis, keepdims=True)

    return replace(y, admits=admits)


@rule("LogSoftmax")
def log_softmax(claim: Claim, x: Interval, axis: int) -> Interval:
    rows = x.swapaxes(axis, -1)
    shifted, _, sums = below_peak(claim, rows)
    y = claim.step(shifted - claim.step(log(claim, sums), 4), 2)
    # Some subtract max + log(sum) at once.
    peak = np.nan_to_num(largest(rows).most, posinf=0)[..., None]
    return y.widened(claim.inner.unit * peak).swapaxes(axis, -1)
