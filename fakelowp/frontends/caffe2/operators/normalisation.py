"""Normalisations and Softmax."""

import math
from typing import Any

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.caffe2.draft import Site, Translator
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


def _spatial_bn(site: Site) -> None:
    if not site.arguments.integer("is_test", 0):
        raise Unsupported("only inference is implemented, so is_test must be 1")
    _per_channel(site, "BatchNormalization")


def _group_norm(site: Site) -> None:
    _per_channel(site, "GroupNormalization", num_groups=site.arguments.integer("group", 32))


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
    "SpatialBN": Translator("X scale bias mean var -> Y", _spatial_bn),
    "InstanceNorm": Translator("X scale bias -> Y", lambda site: _per_channel(site, "InstanceNormalization")),
    "GroupNorm": Translator("X gamma beta -> Y", _group_norm),
    "LayerNorm": Translator("X gamma? beta? -> Y _mean? _std?", _layer_norm),
    "Softmax": Translator("X -> Y", _softmax),
}
