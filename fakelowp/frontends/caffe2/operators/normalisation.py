"""Normalisations and Softmax."""

import math
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.draft import Site, Translator, composed
from fakelowp.frontends.caffe2.operators.products import as_matrix


def _epsilon(site: Site) -> float:
    return site.arguments.number("epsilon", 1e-5)


def _per_channel(site: Site, op: str, **attributes: Any) -> None:
    x, *parameters = site.inputs
    shape = site.shape(x)
    channels = shape[1:][-1:] if site.is_channels_last() else shape[1:2]
    for name in parameters:
        if not channels or (math.prod(site.shape(name)),) != channels:
            raise Error(
                f"{name!r} {list(site.shape(name))} needs a value for each channel of {x!r} {list(shape)}"
            )
    vectors = (site.reshaped("parameter", name, channels) for name in parameters)
    site.finish_in_order(op, x, *vectors, epsilon=_epsilon(site), **attributes)


def _spatial_bn(site: Site, x: str, scale: str, bias: str, mean: str, variance: str, *sums: str) -> list[str]:
    """Unless is_test is set, it uses the batch's own moments, or `sums` of x and x² over several batches."""
    normalise = partial(site.through, partial(_per_channel, op="BatchNormalization"), x, scale, bias)
    if site.arguments.integer("is_test", 0):
        if len(site.outputs) > 1:
            raise Error("with is_test=1 it has one output")
        return [normalise(mean, variance)]
    if len(site.outputs) != 5:
        raise Error("is_test must be 1, unless it has the five outputs of training")
    axis = site.rank(x) - 1 if site.is_channels_last() else 1
    others = [each for each in range(site.rank(x)) if each != axis]
    count = float(
        math.prod(site.shape(x)[each] for each in others) * site.arguments.integer("num_batches", 1)
    )
    if not count:
        return [x, mean, variance, *[site.constant("zeros", np.zeros(site.shape(mean)), site.dtype(x))] * 2]
    if sums:
        own_mean, squares = (site("Div", each, count) for each in sums)
        own_variance = site("Sub", squares, site("Mul", own_mean, own_mean))
    else:
        own_mean, own_variance = _moments(site, x, others)
    momentum = site.arguments.number("momentum", 0.9)
    correction = count / (count - 1) if count > 1 else math.inf
    running = (
        site("Add", site("Mul", old, momentum), site("Mul", new, (1 - momentum) * factor))
        for old, new, factor in ((mean, own_mean, 1.0), (variance, own_variance, correction))
    )
    return [
        normalise(own_mean, own_variance),
        *running,
        own_mean,
        _inverse_root(site, own_variance, _epsilon(site)),
    ]


def _moments(site: Site, x: str, axes: list[int]) -> tuple[str, str]:
    mean = site.reduced("ReduceMean", x, axes, keepdims=1)
    centred = site("Sub", x, mean)
    return site("Squeeze", mean, axes), site.reduced("ReduceMean", site("Mul", centred, centred), axes)


def _inverse_root(site: Site, x: str, epsilon: float) -> str:
    return site("Reciprocal", site("Sqrt", site("Add", x, epsilon)))


def _group_norm(by_channel: bool, site: Site, x: str, *affine: str) -> list[str]:
    groups = math.prod(site.shape(affine[0])) if by_channel else site.arguments.integer("group", 32)
    how = (
        {"op": "InstanceNormalization"} if by_channel else {"op": "GroupNormalization", "num_groups": groups}
    )
    y = site.through(partial(_per_channel, **how), x, *affine)
    if len(site.outputs) == 1:
        return [y]
    batch, *rest = site.shape(x)
    rows = site.reshaped(
        "groups", site.to_channels_first("input", x), (batch, groups, math.prod(rest) // groups)
    )
    mean, variance = _moments(site, rows, [2])
    return [y, mean, _inverse_root(site, variance, _epsilon(site))]


def _rms_norm(site: Site, x: str, *affine: str) -> list[str]:
    shape, axis, epsilon = site.shape(x), site.axis(site.rank(x), 1), site.arguments.number("eps", 0)
    gamma, beta = (site.reshaped("row", name, shape[axis:]) for name in affine)
    y = site("Add", site("RMSNormalization", x, gamma, axis=axis, epsilon=epsilon), beta)
    return [
        y,
        _inverse_root(site, site.reduced("ReduceMean", site("Mul", x, x), range(axis, len(shape))), epsilon),
    ]


def _local_response(site: Site, x: str) -> list[str]:
    shape, size, number = site.shape(x), site.arguments.integer("size", 0), site.arguments.number
    if size % 2 == 0:
        raise Error(f"size must be odd, not {size}")
    axis = len(shape) - 1 if site.is_channels_last() else 1
    columns = (math.prod(shape[:axis]), 1, shape[axis], math.prod(shape[axis + 1 :]))
    window = {"kernel_shape": (size, 1), "pads": (size // 2, 0) * 2, "count_include_pad": 1}
    squares = site("AveragePool", site.reshaped("columns", site("Mul", x, x), columns), **window)
    scale = site(
        "Add", site("Mul", site.reshaped("squares", squares, shape), number("alpha", 0)), number("bias", 1)
    )
    return [site("Mul", x, site("Pow", scale, -number("beta", 0))), scale]


def layer_norm_attributes(site: Site) -> dict[str, Any]:
    x, *affine = site.inputs
    shape = site.shape(x)
    axis = site.axis(len(shape), 1)
    if len(affine) == 1:
        raise Error("it takes gamma and beta together")
    for name in affine:
        if math.prod(site.shape(name)) != math.prod(shape[axis:]):
            raise Error(f"{name!r} {list(site.shape(name))} must be the size of a row, {list(shape[axis:])}")
    # If the net leaves epsilon out, so does the node, because Glow assumes another value.
    return {"axis": axis, "epsilon": _epsilon(site)} if "epsilon" in site.arguments else {"axis": axis}


def _layer_norm(site: Site) -> None:
    site.emit("LayerNorm", site.inputs, site.outputs, **layer_norm_attributes(site))


def _softmax(site: Site) -> None:
    """Caffe2 normalises over every axis from `axis` on."""
    (x,) = site.inputs
    shape = site.shape(x)
    axis = site.axis(len(shape), 1)
    if axis == len(shape) - 1:
        site.finish("Softmax", x, axis=-1)
    else:
        rows = math.prod(shape[:axis]), math.prod(shape[axis:])
        site.finish_as(shape, rows, "Softmax", as_matrix(site, "rows", x, axis), axis=-1)


OPERATORS = {
    "SpatialBN": composed(
        "X scale bias mean var sums? squares? -> Y mean? var? own_mean? own_rstd?", _spatial_bn
    ),
    "InstanceNorm": composed("X scale bias -> Y _mean? _rstd?", partial(_group_norm, True)),
    "GroupNorm": composed("X gamma beta -> Y _mean? _rstd?", partial(_group_norm, False)),
    **dict.fromkeys(
        ("LayerNorm", "C10LayerNorm_DontUseThisOpYet"),
        Translator("X gamma? beta? -> Y _mean? _std?", _layer_norm),
    ),
    "RMSNorm": composed("X gamma beta -> Y _rrms?", _rms_norm),
    "LRN": composed("X -> Y _scale?", _local_response),
    "Softmax": Translator("X -> Y", _softmax),
}
