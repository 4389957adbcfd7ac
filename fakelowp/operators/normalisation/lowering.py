"""Batch, layer, RMS, instance and group normalisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fakelowp.emulator.folds import fold
from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.sums import average, chain
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply
from fakelowp.kernels.schedules import Order

Axes = Sequence[int]


class Statistics(NamedTuple):
    y: Tensor
    mean: Tensor
    deviation: Tensor
    inverse_deviation: Tensor


def _per_channel(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    return [each.reshape((each.size, *(1,) * (x.ndim - 2))) for each in parameters]


def _moments(s: Steps, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    mean = s.kept("mean", average(s, x, axes))
    centred = s.named("centred", s.sub(x, mean))
    return mean, centred, s.named("variance", _mean_square(s, centred, axes))


def _mean_square(s: Steps, x: Tensor, axes: Axes) -> Tensor:
    return average(s, s.named("square", s.mul(x, x)), axes, "sum_of_squares")


def _deviation(s: Steps, variance: Tensor, epsilon: float, kept: bool = True) -> Tensor:
    padded = s.named("variance_plus_epsilon", s.add(variance, s.named("epsilon", s.number(epsilon))))
    return (s.kept if kept else s.named)("deviation", s.sqrt(padded))


def _affine(s: Steps, y: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    y = s.named("scaled", s.mul(y, gamma)) if gamma else y
    return s.result(s.add(y, beta) if beta else y)


@lowers("BatchNormalization")
def batch_normalisation(
    s: Steps,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Tensor, ...]:
    recipe, running = s.arithmetic.batch_norm, []
    var = s.wide.step(var) if recipe == "wide_variance" else s.input(var)
    if training_mode:
        batch_mean, _, batch_var = _moments(s, x, [0, *range(2, x.ndim)])
        for old, new in ((mean, batch_mean), (var, batch_var)):
            fresh = s.mul(new.reshape(old.shape), s.sub(1, momentum))
            running.append(s.result(s.add(s.mul(old, momentum), fresh)))
        mean, var = batch_mean, batch_var
    scale, bias, mean, var = _per_channel(x, scale, bias, mean, var)
    if recipe == "fused":
        wide = s.wide
        alpha = s.named("alpha", wide.div(scale, _deviation(wide, var, epsilon, kept=False)))
        beta = s.kept("beta", s.result(wide.sub(bias, wide.mul(alpha, mean))))
        return s.nnpi_fma(x, s.result(alpha).computed(), beta, then_result=True), *running
    if recipe == "textbook":
        y = s.div(s.named("centred", s.sub(x, mean.computed())), _deviation(s, var, epsilon))
        return _affine(s, s.named("normalised", y), scale.computed(), bias.computed()), *running
    s = s if recipe == "stepwise" else s.narrowed
    deviation = s.step(_deviation(s.wide if recipe == "wide_variance" else s, var, epsilon))
    alpha = s.kept("alpha", s.div(scale, deviation))
    return _affine(s, s.named("centred", s.sub(x, mean.computed())), alpha, bias.computed()), *running


def _stepwise(
    s: Steps, x: Tensor, axes: Axes, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Statistics:
    mean, centred, variance = _moments(s, x, axes)
    deviation = _deviation(s, variance, epsilon)
    y = _affine(s, s.named("normalised", s.div(centred, deviation)), gamma, beta)
    return Statistics(y, *map(s.result, (mean, deviation, s.div(1, deviation))))


def _stashed(
    s: Steps, x: Tensor, axes: Axes, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Statistics:
    mean, centred, variance = _moments(s, x, axes)
    deviation = _deviation(s, variance, epsilon)
    inverse = s.kept("inverse_deviation", s.div(1, deviation))
    y = _affine(s, s.named("normalised", s.result(s.mul(centred, inverse))), gamma, None)
    return Statistics(_affine(s, y, None, beta or ZERO), *map(s.result, (mean, deviation, inverse)))


def _nnpi(
    s: Steps, x: Tensor, axes: Axes, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Statistics:
    r, kept_shape = s.narrowed, x.shape[: axes[0]] + (1,) * len(axes)
    share = s.kept("share", r.div(ONE, s.wide.number(math.prod(x.shape[axes[0] :]))))

    def weighted_sum(weights: Tensor) -> Tensor:
        operands = [x, weights.computed().moved(np.broadcast_to, x.shape)]
        # The block's total is added to +0, which must not change the sign of a zero.
        joins = (r.add, lambda _, block: block)
        sums = fold(
            s, operands, axes, lambda c, a, b: s.nnpi_fma(a, b, c), joins=joins, order=Order(lanes=32)
        )
        return sums.reshape(kept_shape)

    mean = s.named("mean", weighted_sum(share))
    mean_square = s.named("mean_square", weighted_sum(r.mul(x, share)))
    variance = s.named("variance", s.relu(s.nnpi_fma(mean, apply("negate", mean), mean_square)))
    deviation = _deviation(r, variance, epsilon)
    inverse = s.kept("inverse_deviation", r.div(ONE, deviation))
    y = s.named("normalised", r.mul(s.named("centred", r.sub(x, mean)), inverse))
    return Statistics(
        s.nnpi_fma(y, gamma or ONE, beta or ZERO) if gamma or beta else y, mean, deviation, inverse
    )


def _glow(
    s: Steps, x: Tensor, axes: Axes, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Statistics:
    r, count = s.narrowed, math.prod(x.shape[axes[0] :])

    def mean_of(values: Tensor, name: str) -> Tensor:
        return r.div(s.named(name, s.result(chain(s, values, axes, s.unclipped.add, 0))), count)

    mean = s.kept("mean", mean_of(x, "sum"))
    mean_square = mean_of(s.named("square", r.mul(x, x)), "sum_of_squares")
    deviation = _deviation(r, s.named("variance", s.relu(r.sub(mean_square, r.mul(mean, mean)))), epsilon)
    inverse = s.kept("inverse_deviation", r.div(ONE, deviation))
    shift = s.kept("shift", r.mul(apply("negate", inverse), mean))
    y = s.named("normalised", r.add(r.mul(x, inverse), shift))
    return Statistics(_affine(r, y, gamma or ONE, beta or ZERO), mean, deviation, inverse)


_LAYER_RECIPES = {"stepwise": _stepwise, "stashed": _stashed, "nnpi": _nnpi, "glow": _glow}


@lowers("LayerNormalization")
def layer_normalisation(
    s: Steps, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float
) -> tuple[Tensor, ...]:
    axes = range(x.ndim)[axis:]
    y, mean, _, inverse = _LAYER_RECIPES[s.arithmetic.layer_norm](s, x, axes, scale, bias, epsilon)
    return y, mean, inverse


@lowers("LayerNorm")
def layer_norm(
    s: Steps, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, *, axis: int, epsilon: float
) -> tuple[Tensor, ...]:
    axes, row = range(x.ndim)[axis:], x.shape[axis:]
    gamma, beta = gamma and gamma.reshape(row), beta and beta.reshape(row)
    y, mean, deviation, _ = _LAYER_RECIPES[s.arithmetic.layer_norm](s, x, axes, gamma, beta, epsilon)
    shape = (*x.shape[: axes[0]], 1)
    return y, mean.reshape(shape), deviation.reshape(shape)


@lowers("RMSNormalization")
def rms_normalisation(s: Steps, x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> Tensor:
    variance = s.named("variance", _mean_square(s, x, range(x.ndim)[axis:]))
    return _affine(s, s.named("normalised", s.div(x, _deviation(s, variance, epsilon))), scale, None)


@lowers("InstanceNormalization", "GroupNormalization")
def group_normalisation(
    s: Steps, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int | None = None, epsilon: float
) -> Tensor:
    groups = num_groups or x.shape[1]
    _, centred, variance = _moments(
        s, x.reshape((x.shape[0], groups, math.prod(x.shape[1:]) // (groups or 1))), [2]
    )
    y = s.kept("normalised", s.div(centred, _deviation(s, variance, epsilon))).reshape(x.shape)
    return _affine(s, y, *_per_channel(x, scale, bias))
