"""Convolutions and pools."""

from functools import partial
from typing import Any

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.caffe2.draft import Site, Translator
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
    group = site.arguments.integer("group", 1)
    site.finish_in_order(op, x, site.to_channels_first("filter", w), *bias, group=group, **attributes)


def _pool(op: str, site: Site) -> None:
    rank = _spatial_rank(site)
    if site.arguments.integer("global_pooling", 0):
        site.finish_in_order(f"Global{op}", *site.inputs)
        return
    kernel = _per_axis(site, "kernel", "hw", rank, 0)
    if min(kernel) < 1:
        raise Error("it needs a kernel, or global_pooling=1")
    attributes = _placement(site)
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


_RANKS = ("", "1D", "2D", "3D")

OPERATORS = {
    **{f"Conv{rank}": Translator("X W b? -> Y", partial(_convolution, "Conv")) for rank in _RANKS},
    "ConvTranspose": Translator("X W b? -> Y", partial(_convolution, "ConvTranspose")),
    **{
        op + rank: Translator("X -> Y", partial(_pool, op))
        for op in ("MaxPool", "AveragePool")
        for rank in _RANKS
    },
}
