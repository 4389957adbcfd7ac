"""Batch, layer, RMS, instance and group normalisation."""

from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fakelowp.reference.activations import relu
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import average
from fakelowp.reference.unit import Unit, operator

_NNPI_LANES = 32


class Normalised(NamedTuple):
    y: Array
    mean: Array
    deviation: Array
    inverse_deviation: Array


def as_rows(x: Any, axis: int) -> Any:
    return x.reshape((*x.shape[:axis], prod(x.shape[axis:])))


def by_channel(x: Any) -> Any:
    """A row for each channel."""
    return as_rows(x.swapaxes(0, 1), 1) if len(x.shape) > 1 else x[None]


def by_group(x: Any, groups: int | None) -> Any:
    """A row for each group of channels in each batch. Each channel is a group unless told otherwise."""
    batch, channels, *sizes = x.shape
    return as_rows(x.reshape((batch, groups, channels // groups, *sizes)) if groups else x, 2)


def along_channels(parameter: Any, rank: int) -> Any:
    return parameter.reshape((prod(parameter.shape), *[1] * (rank - 2)))


def _moments(unit: Unit, rows: Array) -> tuple[Array, Array, Array]:
    """The mean, the differences from it and the variance, along the last axis."""
    mean = average(unit, rows)[..., None]
    centred = unit.sub(rows, mean)
    return mean, centred, average(unit, unit.mul(centred, centred))[..., None]


def _scaled_and_shifted(unit: Unit, y: Array, gamma: Array | None, beta: Array | None) -> Array:
    y = y if gamma is None else unit.mul(y, gamma)
    return unit.result(y if beta is None else unit.add(y, beta))


@operator("BatchNormalization")
def batch_normalisation(
    unit: Unit,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Array, ...]:
    var = unit.wide(var) if unit.arithmetic.batch_norm == "wide_variance" else unit.input(var, 4)
    running = []
    if training_mode:
        batch_mean, _, batch_var = _moments(unit, by_channel(x))
        running = [
            unit.result(unit.add(unit.mul(old, momentum), unit.mul(new[:, 0], unit.sub(1, momentum))))
            for old, new in ((mean, batch_mean), (var, batch_var))
        ]
        mean, var = batch_mean, batch_var
    scale, bias, mean, var = (along_channels(each, x.ndim) for each in (scale, bias, mean, var))
    return _batch_normalised(unit, x, scale, bias, mean, var, epsilon), *running


def _batch_normalised(
    unit: Unit, x: Array, scale: Array, bias: Array, mean: Array, var: Array, epsilon: float
) -> Array:
    R, recipe = unit.result, unit.arithmetic.batch_norm
    if recipe == "stepwise":
        alpha = unit.div(scale, unit.sqrt(unit.add(var, epsilon)))
        return _scaled_and_shifted(unit, unit.sub(x, mean), alpha, bias)
    if recipe == "textbook":
        y = unit.div(unit.sub(x, mean), unit.sqrt(unit.add(var, epsilon)))
        return _scaled_and_shifted(unit, y, scale, bias)
    if recipe == "fused":
        alpha = scale / np.sqrt(var + epsilon)
        return R(unit.fused(x, R(alpha), R(bias - alpha * mean)))
    deviation = R(np.sqrt(var + epsilon if recipe == "wide_variance" else R(var + R(epsilon))))
    return R(R(R(x - mean) * R(scale / deviation)) + bias)


def _stepwise(unit: Unit, x: Array, gamma: Array | None, beta: Array | None, epsilon: float) -> Normalised:
    mean, centred, var = _moments(unit, x)
    deviation = unit.sqrt(unit.add(var, epsilon))
    y = _scaled_and_shifted(unit, unit.div(centred, deviation), gamma, beta)
    return Normalised(y, *map(unit.result, (mean, deviation, unit.div(1, deviation))))


def _stashed(unit: Unit, x: Array, gamma: Array | None, beta: Array | None, epsilon: float) -> Normalised:
    R, (mean, centred, var) = unit.result, _moments(unit, x)
    deviation = unit.sqrt(unit.add(var, epsilon))
    inverse = unit.div(1, deviation)
    y = _scaled_and_shifted(unit, R(unit.mul(centred, inverse)), gamma, None)
    return Normalised(R(unit.add(y, 0 if beta is None else beta)), R(mean), R(deviation), R(inverse))


def _nnpi(unit: Unit, x: Array, gamma: Array | None, beta: Array | None, epsilon: float) -> Normalised:
    R, F = unit.result, unit.fused
    n = R(1 / unit.wide(x.shape[-1]))
    mean, square = np.zeros((2, *x.shape[:-1], _NNPI_LANES), x.dtype)
    for first in range(0, x.shape[-1], _NNPI_LANES):
        run = x[..., first : first + _NNPI_LANES]
        lanes = (..., slice(run.shape[-1]))
        mean[lanes], square[lanes] = F(run, n, mean[lanes]), F(run, R(run * n), square[lanes])
    while mean.shape[-1] > 1:
        mean, square = (R(v[..., 0::2] + v[..., 1::2]) for v in (mean, square))
    deviation = R(np.sqrt(R(relu(F(mean, -mean, square)) + R(epsilon))))
    inverse = R(1 / deviation)
    y = R(R(x - mean) * inverse)
    if gamma is not None or beta is not None:
        y = F(y, unit.wide(1) if gamma is None else gamma, unit.wide(0) if beta is None else beta)
    return Normalised(y, mean, deviation, inverse)


def _glow(unit: Unit, x: Array, gamma: Array | None, beta: Array | None, epsilon: float) -> Normalised:
    R, H = unit.result, unit.unclipped

    def mean_of(v: Array) -> Array:
        sums = reduce(lambda s, term: H(s + term), np.moveaxis(v, -1, 0), np.zeros(v.shape[:-1], v.dtype))
        return R(R(sums) / R(unit.wide(v.shape[-1])))[..., None]

    mean = mean_of(x)
    var = relu(R(mean_of(R(x * x)) - R(mean * mean)))
    deviation = R(np.sqrt(R(var + R(epsilon))))
    inverse = R(1 / deviation)
    t = R(R(x * inverse) + R(-inverse * mean))
    y = R(R(t * (1 if gamma is None else gamma)) + (0 if beta is None else beta))
    return Normalised(y, mean, deviation, inverse)


_LAYER_RECIPES = {"stepwise": _stepwise, "stashed": _stashed, "nnpi": _nnpi, "glow": _glow}


def _parameter_rows(parameter: Array | None, x: Array, axis: int) -> Array | None:
    return None if parameter is None else as_rows(np.broadcast_to(parameter, x.shape), axis)


@operator("LayerNormalization")
def layer_normalisation(
    unit: Unit, x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float
) -> tuple[Array, ...]:
    gamma, beta = _parameter_rows(scale, x, axis), _parameter_rows(bias, x, axis)
    y, mean, _, inverse = _LAYER_RECIPES[unit.arithmetic.layer_norm](
        unit, as_rows(x, axis), gamma, beta, epsilon
    )
    shape = mean.shape + (1,) * (x.ndim - mean.ndim)
    return y.reshape(x.shape), mean.reshape(shape), inverse.reshape(shape)


@operator("LayerNorm")
def layer_norm(
    unit: Unit, x: Array, gamma: Array | None = None, beta: Array | None = None, *, axis: int, epsilon: float
) -> tuple[Array, ...]:
    rows = as_rows(x, axis)
    gamma, beta = (None if each is None else each.ravel() for each in (gamma, beta))
    y, mean, deviation, _ = _LAYER_RECIPES[unit.arithmetic.layer_norm](unit, rows, gamma, beta, epsilon)
    return y.reshape(x.shape), mean, deviation


@operator("RMSNormalization")
def rms_normalisation(unit: Unit, x: Array, scale: Array, *, axis: int, epsilon: float) -> Array:
    rows, gamma = as_rows(x, axis), _parameter_rows(scale, x, axis)
    root = unit.sqrt(unit.add(average(unit, unit.mul(rows, rows)), epsilon))
    return _scaled_and_shifted(unit, unit.div(rows, root[..., None]), gamma, None).reshape(x.shape)


@operator("InstanceNormalization")
@operator("GroupNormalization")
def group_normalisation(
    unit: Unit, x: Array, scale: Array, bias: Array, *, num_groups: int | None = None, epsilon: float
) -> Array:
    _, centred, var = _moments(unit, by_group(x, num_groups))
    y = unit.div(centred, unit.sqrt(unit.add(var, epsilon))).reshape(x.shape)
    return _scaled_and_shifted(unit, y, along_channels(scale, x.ndim), along_channels(bias, x.ndim))
