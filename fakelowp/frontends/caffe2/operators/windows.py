"""Convolutions and pools."""

import math
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.caffe2.draft import Site, Translator, composed
from fakelowp.graph.shapes import checked_shape
from fakelowp.graph.windows import place_windows

# By the argument legacy_pad. The fourth kind is Caffe's pooling, which rounds the output's size up.
_PADDINGS: tuple[dict[str, Any], ...] = (
    {},
    {"auto_pad": "VALID"},
    {"auto_pad": "SAME_UPPER"},
    {"ceil_mode": 1},
)


def _per_axis(site: Site, name: str, sides: str, count: int, default: int) -> tuple[int, ...]:
    """Caffe2 spells each setting three ways, such as `strides`, `stride`, or `stride_h` and `stride_w`."""
    arguments = site.arguments
    if name in arguments:
        return (arguments.integer(name, default),) * count
    if any(f"{name}_{side}" in arguments for side in sides):
        values = tuple(arguments.integer(f"{name}_{side}", default) for side in sides)
    else:
        values = arguments.integers(f"{name}s") or (default,) * count
    if len(values) != count:
        raise Error(f"{name}s has {len(values)} values where the input calls for {count}")
    return values


def _spatial_rank(site: Site) -> int:
    shape = site.shape(site.inputs[0])
    if len(shape) < 3:
        raise Error(f"{site.inputs[0]!r} {list(shape)} needs a batch, channels and at least one more axis")
    return len(shape) - 2


def _placement(site: Site) -> dict[str, Any]:
    rank, legacy = _spatial_rank(site), site.arguments.integer("legacy_pad", 0)
    if not 0 <= legacy < len(_PADDINGS):
        raise Error(f"legacy_pad must be from 0 to {len(_PADDINGS) - 1}, not {legacy}")
    attributes = {"strides": _per_axis(site, "stride", "hw", rank, 1), **_PADDINGS[legacy]}
    if "auto_pad" not in attributes:
        attributes["pads"] = _per_axis(site, "pad", "tlbr", 2 * rank, 0)
    if set(dilations := _per_axis(site, "dilation", "hw", rank, 1)) != {1}:
        attributes["dilations"] = dilations
    return attributes


def _convolution(op: str, site: Site) -> None:
    x, w, *bias = site.inputs
    site.finish_in_order(
        op, x, site.to_channels_first("filter", w), *bias, **convolution_attributes(op, site)
    )


def convolution_attributes(op: str, site: Site) -> dict[str, Any]:
    x, w = site.inputs[:2]
    rank, attributes = _spatial_rank(site), _placement(site)
    if "ceil_mode" in attributes or (op == "ConvTranspose" and "auto_pad" in attributes):
        raise Unsupported(f"legacy_pad={site.arguments.integer('legacy_pad', 0)} is not implemented")
    filters = site.shape(w)
    kernel = filters[1:-1] if site.is_channels_last() else filters[2:]
    declared = _per_axis(site, "kernel", "hw", rank, 0)
    if len(kernel) != rank or (any(declared) and declared != kernel):
        raise Error(
            f"{w!r} {list(filters)} does not suit {x!r} {list(site.shape(x))} and the kernel {list(declared)}"
        )
    if op == "ConvTranspose":
        attributes["output_padding"] = _per_axis(site, "adj", "hw", rank, 0)
    return {"group": site.arguments.integer("group", 1), **attributes}


def _pool(op: str, site: Site, **fixed: Any) -> None:
    rank = _spatial_rank(site)
    if site.arguments.integer("global_pooling", 0):
        site.finish_in_order(f"Global{op}", *site.inputs)
        return
    kernel = _per_axis(site, "kernel", "hw", rank, 0)
    if min(kernel) < 1:
        raise Error("it needs a kernel, or global_pooling=1")
    attributes = _placement(site) | fixed
    # If the net leaves it out, so does the node, because Glow assumes another value.
    if op == "AveragePool" and "count_include_pad" in site.arguments:
        attributes["count_include_pad"] = site.arguments.integer("count_include_pad", 0)
    if attributes.get("count_include_pad") and "ceil_mode" in attributes:
        attributes = _with_overhang_as_padding(site, kernel, **attributes)
    site.finish_in_order(op, *site.inputs, kernel_shape=kernel, **attributes)


def _with_overhang_as_padding(
    site: Site, kernel: tuple[int, ...], count_include_pad: int, **placement: Any
) -> dict[str, Any]:
    """Caffe2 counts the part of the last window that lies past the padding, and ONNX does not."""
    shape = site.shape(site.inputs[0])
    windows = place_windows(shape[1:-1] if site.is_channels_last() else shape[2:], kernel, **placement)
    after = tuple(map(sum, zip(windows.after, windows.overhang, strict=True)))
    return placement | {
        "pads": windows.before + after,
        "ceil_mode": 0,
        "count_include_pad": count_include_pad,
    }


def _spatial_axes(site: Site) -> range:
    first = 1 if site.is_channels_last() else 2
    return range(first, first + _spatial_rank(site))


def _lp_pool(site: Site, x: str) -> str:
    p, sizes = site.arguments.number("p", 2), [site.shape(x)[axis] for axis in _spatial_axes(site)]
    kernel = (
        sizes
        if site.arguments.integer("global_pooling", 0)
        else _per_axis(site, "kernel", "hw", len(sizes), 0)
    )
    mean = site.through(partial(_pool, "AveragePool", count_include_pad=1), site("Pow", site("Abs", x), p))
    return site("Pow", site("Mul", mean, float(math.prod(kernel))), 1 / p)


def _resize_nearest(site: Site, x: str, given: str = "") -> str:
    scales: Any = [site.arguments.number(f"{side}_scale", 1) for side in ("height", "width")]
    scales = site.weight(given).ravel() if given else np.float32(scales)
    if not all(0 < scale < math.inf for scale in scales):
        raise Error(f"the scales must be positive, not {scales.tolist()}")
    for axis, scale in zip(_spatial_axes(site), scales, strict=True):
        size = site.shape(x)[axis]
        (count,) = checked_shape([int(np.float32(size) * scale)])
        x = site(
            "Gather", x, np.minimum(np.int64(np.arange(count, dtype=np.float32) / scale), size - 1), axis=axis
        )
    return x


def _pad_image(site: Site, x: str) -> str:
    pads, value = _per_axis(site, "pad", "tlbr", 4, 0), site.arguments.number("value", 0)
    return site("Pad", x, pads, value, _spatial_axes(site), mode=site.arguments.text("mode", "constant"))


def _shuffle_channels(site: Site, x: str) -> str:
    axis, groups = site.rank(x) - 1 if site.is_channels_last() else 1, site.arguments.integer("group", 1)
    if groups < 1 or (channels := site.shape(x)[axis]) % groups:
        raise Error(f"the channels of {x!r} {list(site.shape(x))} cannot be cut into {groups} groups")
    return site("Gather", x, np.arange(channels).reshape(groups, -1).T.ravel(), axis=axis)


_RANKS = ("", "1D", "2D", "3D")

OPERATORS = {
    **{f"Conv{rank}": Translator("X W b? -> Y", partial(_convolution, "Conv")) for rank in _RANKS},
    "ConvRelu": composed(
        "X W b? -> Y",
        lambda site, *inputs: site("Relu", site.through(partial(_convolution, "Conv"), *inputs)),
    ),
    "LpPool": composed("X -> Y", _lp_pool),
    "ResizeNearest": composed("X scales? -> Y", _resize_nearest),
    "PadImage": composed("X -> Y", _pad_image),
    "ChannelShuffle": composed("X -> Y", _shuffle_channels),
    "ConvTranspose": Translator("X W b? -> Y", partial(_convolution, "ConvTranspose")),
    **{
        op + rank: Translator("X -> Y", partial(_pool, op))
        for op in ("MaxPool", "AveragePool")
        for rank in _RANKS
    },
}
