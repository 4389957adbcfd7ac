"""Rules for the normalisations."""

from dataclasses import replace

import numpy as np

from fakelowp.comparison.bound.claims import Claim, Precision, rule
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
    rearranged,
    squared,
)
from fakelowp.comparison.bound.sums import average
from fakelowp.operators.elementwise.bound import root
from fakelowp.reference.normalisation import along_channels, as_rows, by_channel, by_group

# The recipes that fold the mean into the bias, or take the variance in one pass.
_FOLDING_RECIPES = ("fused", "nnpi", "glow")


def _moments(claim: Claim, rows: Interval, epsilon: float) -> tuple[Interval, Interval]:
    """The mean and variance along the last axis, by two passes or by Welford's updates."""
    mean = average(claim, rows)[..., None]
    squares = claim.inner(squared(claim.inner(rows - mean)))
    var = average(claim, squares)[..., None]
    if claim.one_pass_variance:
        one_pass = average(claim, claim.inner(squared(rows), 3))[..., None]
        one_pass = claim.inner(one_pass - claim.inner(squared(mean)))
        if claim.recipe in _FOLDING_RECIPES:
            var = hull(var, one_pass)
        else:
            # It may lose digits, but not so many that a normalised value is far beyond its limit, √n.
            peak = squares.least.max(axis=-1, keepdims=True, initial=0)
            floor = np.maximum(peak / (2 * max(rows.shape[-1], 1)), epsilon / 256) - epsilon
            one_pass = replace(one_pass, lower=np.maximum(one_pass.lower, floor))
            var = rearranged(var, one_pass, claim.inner.largest / 2)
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
    textbook = claim.step(claim.step(centred * inverse) * gamma) + beta
    scaling = level if claim.recipe not in ("", "textbook") else level.unbounded
    factor = scaling(inverse * gamma)
    y = hull(textbook, scaling(centred * factor) + beta)
    if scaling.bounded:
        textbook = y

    # As x · factor + (beta - mean · factor), the two products are rounded before they cancel.
    sizes, factor = x.closed().most + mean.closed().most, factor.closed()
    products = sizes * factor.most
    y = y.widened(level.unit * (3 * products + 2 * beta.most) + level.tiny * (sizes + 2))
    if claim.recipe in _FOLDING_RECIPES:
        textbook = also(y, ~(products + beta.most <= level.largest), ANYTHING)
    y = rearranged(claim.wide(textbook), claim.wide(y), claim.result.largest)
    # Infinite operands may meet in the folded form where the textbook's is merely infinite.
    y = y.flagged(NAN * (np.isinf(textbook.closed().most) & ~(products + beta.most <= level.largest)))
    # Against x and the mean, which may be far larger, even a result of zeros would be conclusive.
    return between(y.lower, y.upper, y.flags, np.maximum(gamma.least, beta.least))


def _with_stored_statistics(
    claim: Claim, x: Interval, mean: Interval, var: Interval, epsilon: float, gamma: Interval, beta: Interval
) -> Interval:
    """An operator with no stash_type may store its statistics like any step."""
    textbook, stored = (
        _normalised(claim, level, x, level(mean), _deviation(level, level(var), epsilon), gamma, beta)
        for level in (claim.inner, claim.step if claim.recipe else claim.step.unbounded)
    )
    return stored if claim.recipe else rearranged(textbook, stored, claim.result.largest)


@rule("BatchNormalization")
def batch_normalisation(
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
    scale, bias = (along_channels(each, len(x.shape)) for each in (scale, bias))
    shape = scale.shape
    if not training_mode:
        deviation = _deviation(claim.step, var.reshape(shape), epsilon)
        return (_normalised(claim, claim.step, x, mean.reshape(shape), deviation, scale, bias),)
    moments = _moments(claim, by_channel(x), epsilon)
    kept, stored = claim.scalar(momentum), claim.step.unbounded
    running = [
        claim.wide(claim.step(old * kept) + claim.step(stored(new[:, 0]) * (ONE - kept), 2))
        for old, new in zip((mean, var), moments, strict=True)
    ]
    mean, var = (each.reshape(shape) for each in moments)
    return _with_stored_statistics(claim, x, mean, var, epsilon, scale, bias), *running


def _like_input(statistic: Interval, x: Interval) -> Interval:
    return statistic.reshape(statistic.shape + (1,) * (len(x.shape) - len(statistic.shape)))


@rule("LayerNormalization")
def layer_normalisation(
    claim: Claim, x: Interval, scale: Interval, bias: Interval | None = None, *, axis: int, epsilon: float
) -> tuple[Interval, ...]:
    mean, var = (_like_input(each, x) for each in _moments(claim, as_rows(x, axis), epsilon))
    deviation = _deviation(claim.inner, var, epsilon)
    return (
        _normalised(claim, claim.inner, x, mean, deviation, scale, bias),
        mean,
        claim.inner(ONE / deviation),
    )


@rule("LayerNorm")
def layer_norm(
    claim: Claim, x: Interval, *affine: Interval | None, axis: int, epsilon: float
) -> tuple[Interval, ...]:
    rows = as_rows(x, axis)
    gamma, beta = (each and each.reshape(rows.shape[-1:]) for each in (*affine, None, None)[:2])
    mean, var = _moments(claim, rows, epsilon)
    deviation = _deviation(claim.inner, var, epsilon)
    return (
        _normalised(claim, claim.inner, rows, mean, deviation, gamma, beta).reshape(x.shape),
        mean,
        deviation,
    )


@rule("RMSNormalization")
def rms_normalisation(claim: Claim, x: Interval, scale: Interval, *, axis: int, epsilon: float) -> Interval:
    squares = _like_input(average(claim, claim.inner(squared(as_rows(x, axis)))), x)
    return _normalised(claim, claim.inner, x, ZERO, _deviation(claim.inner, squares, epsilon), scale, None)


@rule("InstanceNormalization", "GroupNormalization")
def group_normalisation(
    claim: Claim,
    x: Interval,
    scale: Interval,
    bias: Interval,
    *,
    epsilon: float,
    num_groups: int | None = None,
) -> Interval:
    groups = by_group(x, num_groups)
    mean, var = (
        each.map(lambda field: np.broadcast_to(field, groups.shape)).reshape(x.shape)
        for each in _moments(claim, groups, epsilon)
    )
    scale, bias = (along_channels(each, len(x.shape)) for each in (scale, bias))
    if not num_groups:
        return _with_stored_statistics(claim, x, mean, var, epsilon, scale, bias)
    deviation = _deviation(claim.inner, claim.inner(var), epsilon)
    return _normalised(claim, claim.inner, x, claim.inner(mean), deviation, scale, bias)
