"""Rules for the normalisations."""

from math import prod

import numpy as np

from fakelowp.comparison.bound.claims import Claim, Precision
from fakelowp.comparison.bound.elementwise import root
from fakelowp.comparison.bound.intervals import (
    ANYTHING,
    NAN,
    ONE,
    ZERO,
    Interval,
    also,
    between,
    exactly,
    hull,
    squared,
)
from fakelowp.comparison.bound.rules import rule
from fakelowp.comparison.bound.sums import average
from fakelowp.graph.layouts.axes import channel_groups, per_channel, split_at


def _moments(claim: Claim, rows: Interval) -> tuple[Interval, Interval]:
    """The mean and variance along the last axis, by two passes or by Welford's updates."""
    mean = average(claim, rows)[..., None]
    var = average(claim, claim.inner(squared(claim.inner(rows - mean))))[..., None]
    if claim.one_pass_variance:
        squares = average(claim, claim.inner(squared(rows), 3))[..., None]
        var = hull(var, claim.inner(squares - claim.inner(squared(mean))))
    # Welford's updates go on to subtract one infinity from another.
    return mean.flagged(NAN * (mean.flags != 0)), var.flagged(NAN * (var.flags != 0))


def _deviation(level: Precision, var: Interval, epsilon: float) -> Interval:
    return level(root(level(var + level(exactly(epsilon)))), 2)


def _normalised(
    claim: Claim,
    level: Precision,
    x: Interval,
    mean: Interval,
    deviation: Interval,
    gamma: Interval | None,
    beta: Interval | None,
) -> Interval:
    """(x - mean) / deviation · gamma + beta, however that is grouped."""
    gamma, beta = gamma or ONE, beta or ZERO
    centred, inverse = level(x - mean), level(ONE / deviation)
    factor = level(inverse * gamma)
    y = hull(claim.step(claim.step(centred * inverse) * gamma), level(centred * factor)) + beta

    # As x · factor + (beta - mean · factor), the two products are rounded before they cancel.
    sizes, factor = x.closed().most + mean.closed().most, factor.closed()
    products = sizes * factor.most
    y = y.widened(level.unit * (3 * products + 2 * beta.most) + level.tiny * (sizes + 2))
    y = also(y, ~(products + beta.most <= level.largest), ANYTHING)
    # Against x and the mean, which may be far larger, even a result of zeros would be conclusive.
    return claim.wide(between(y.lower, y.upper, y.flags, np.maximum(gamma.least, beta.least)))


@rule("BatchNormalization")
def batch_normalization(
    claim: Claim,
    x: Interval,
    scale: Interval,
    bias: Interval,
    mean: Interval,
    var: Interval,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Interval, ...]:
    shape, running = per_channel(x.shape), []
    if training_mode:
        rows = x.swapaxes(0, 1) if len(x.shape) > 1 else x
        moments = _moments(claim, rows.reshape((shape[0], x.shape[0] * prod(x.shape[2:]))))
        kept = claim.scalar(momentum)
        running = [
            claim.wide(claim.step(old * kept) + claim.step(claim.step(new[:, 0]) * (ONE - kept), 2))
            for old, new in zip((mean, var), moments, strict=True)
        ]
        mean, var = map(claim.step, moments)
    scale, bias, mean, var = (each.reshape(shape) for each in (scale, bias, mean, var))
    return _normalised(
        claim, claim.step, x, mean, _deviation(claim.step, var, epsilon), scale, bias
    ), *running


def _rows(x: Interval, axis: int) -> Interval:
    outer, inner = split_at(x.shape, axis)
    return x.reshape((*outer, prod(inner)))


def _like_input(statistic: Interval, x: Interval) -> Interval:
    return statistic.reshape(statistic.shape + (1,) * (len(x.shape) - len(statistic.shape)))


@rule("LayerNormalization")
def layer_normalization(
    claim: Claim,
    x: Interval,
    scale: Interval,
    bias: Interval | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Interval, ...]:
    mean, var = (_like_input(each, x) for each in _moments(claim, _rows(x, axis)))
    deviation = _deviation(claim.inner, var, epsilon)
    return (
        _normalised(claim, claim.inner, x, mean, deviation, scale, bias),
        mean,
        claim.inner(ONE / deviation),
    )


@rule("LayerNorm")
def layer_norm(
    claim: Claim, x: Interval, *affine: Interval | None, axis: int = 1, epsilon: float = 1e-5
) -> tuple[Interval, ...]:
    rows = _rows(x, axis)
    gamma, beta = (each and each.reshape(rows.shape[-1:]) for each in (*affine, None, None)[:2])
    mean, var = _moments(claim, rows)
    deviation = _deviation(claim.inner, var, epsilon)
    return (
        _normalised(claim, claim.inner, rows, mean, deviation, gamma, beta).reshape(x.shape),
        mean,
        deviation,
    )


@rule("RMSNormalization")
def rms_normalization(
    claim: Claim, x: Interval, scale: Interval, *, axis: int, epsilon: float, stash_type: int
) -> Interval:
    squares = _like_input(average(claim, claim.inner(squared(_rows(x, axis)))), x)
    return _normalised(claim, claim.inner, x, ZERO, _deviation(claim.inner, squares, epsilon), scale, None)


@rule("InstanceNormalization", "GroupNormalization")
def group_normalization(
    claim: Claim,
    x: Interval,
    scale: Interval,
    bias: Interval,
    *,
    num_groups: int | None,
    epsilon: float,
    stash_type: int,
) -> Interval:
    groups, shape = x.reshape(channel_groups(x.shape, num_groups)), per_channel(x.shape)
    mean, var = (
        each.map(lambda field: np.broadcast_to(field, groups.shape)).reshape(x.shape)
        for each in _moments(claim, groups)
    )
    # InstanceNormalization has no stash_type, so its statistics may be stored like any step.
    level = claim.inner if num_groups else claim.step
    deviation = _deviation(level, level(var), epsilon)
    return _normalised(claim, level, x, level(mean), deviation, scale.reshape(shape), bias.reshape(shape))
