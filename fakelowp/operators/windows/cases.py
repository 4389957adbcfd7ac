"""Cases of the convolutions and pools."""

from functools import partial
from math import prod
from typing import Any

from fakelowp.graph.windows import place_windows
from fakelowp.operators.products.cases import weight_scale
from fakelowp.strategies.sketch import BATCH_ONLY, Drawn, Layer, Probe, Sketch, cases, probes

IMAGE_RANKS = (3, 4, 4, 4, 4, 4, 5)


def _real_window(s: Sketch, x: Drawn) -> dict[str, Any]:
    """The square ones that models have, for which libraries keep special kernels."""
    usual = [(1, 1), (3, 1), (3, 1), (3, 1), (3, 2), (3, 2), (2, 2), (1, 2)]
    if x.rank < 5 and x.shape[1] <= 4:  # a first layer
        usual = [(1, 1), (3, 1), (3, 2), (7, 2), (7, 2), (7, 2), (16, 16), (4, 4), (11, 4)]
    elif x.rank < 5:
        usual += [(5, 1), (7, 1)][: 1 + (x.size < 2**17)]
    kernel, stride = s.pick("kernel and stride", [each for each in usual if each[0] <= min(x.shape[2:])])
    rank, pad = x.rank - 2, kernel // 2 * (kernel % 2)
    window = {"kernel_shape": (kernel,) * rank, "strides": (stride,) * rank, "pads": (pad,) * 2 * rank}
    if (kernel, stride) == (3, 1) and s.rarely("dilated", 3):
        return {**window, "dilations": (2,) * rank, "pads": (2,) * 2 * rank}
    return window


def any_window(s: Sketch, x: Drawn) -> dict[str, Any]:
    """Attributes of a window that fits, and that never lies wholly in the padding."""
    if s.room:
        return _real_window(s, x)
    axes = []
    dilated = s.rarely("dilated", 4)
    for axis in range(2 - x.rank, 0):
        size = x.shape[axis]
        kernel = s.pick(f"kernel {axis}", (1, 2, 3, 3, 3, 3, 4, 5, 7) if x.rank < 5 else (1, 2))
        dilation = (
            s.pick(f"dilation {axis}", [each for each in (1, 2, 2, 3, 4) if each <= size])
            if dilated and size > 1
            else 1
        )
        before, after = (s.pick(f"pad {end} {axis}", (0, 0, *range(kernel))) for end in ("before", "after"))
        kernel = min(kernel, (size + before + after - 1) // dilation + 1)
        before, after = min(before, kernel - 1), min(after, kernel - 1)
        after += max((kernel - 1) * dilation + 1 - (size + before + after), 0)
        axes.append((kernel, s.pick(f"stride {axis}", (1, 1, 1, 1, 2, 2, 3, 4)), dilation, before, after))
    kernel_shape, strides, dilations, befores, afters = zip(*axes, strict=True)
    window = {"kernel_shape": kernel_shape, "strides": strides}
    if dilated:
        return {**window, "dilations": dilations, "pads": befores + afters}
    if auto_pad := s.pick("auto_pad", (*[None] * 10, "SAME_UPPER", "SAME_LOWER")):
        return {**window, "auto_pad": auto_pad}
    if not any(befores + afters) and s.rarely("VALID", 3):
        return {**window, "auto_pad": "VALID"}
    return {**window, "pads": befores + afters}


def counts_of(x: Drawn, kernel_shape: tuple[int, ...], **window: Any) -> tuple[int, ...]:
    return place_windows(x.shape[2:], kernel_shape, **window).counts


def _groups(s: Sketch, x: Drawn, taps: int = 9) -> tuple[int, int]:
    """The number of groups, and of filters in each."""
    channels = x.shape[1]
    if s.room:
        group = s.pick("group", (1, 1, 1, 1, *[32] * (channels % 32 == 0), channels))
        beside = max(x.size * taps // 512, x.size // channels * group // 2, channels * taps // 4)
        return group, s.real_size(
            "filters", (16, 32, 64, 64, 96, 128, 128, 256, 256, 512) if group == 1 else (1, 1, 2, 4), beside
        )
    group = s.pick("group", (1, 1, 1, 1, *(g for g in (2, 3) if channels % g == 0), min(channels, 9)))
    group = group if channels % group == 0 else 1
    return group, s.size("filters", most=33 // group, beside=x.size // 4)


def convolve(s: Sketch, x: Drawn, filters: int, group: int = 1, **window: Any) -> Drawn:
    shape = (filters, x.shape[1] // group, *window["kernel_shape"])
    w = s.parameter("w", shape, weight_scale(prod(shape[1:])))
    bias = s.addend("b", (filters,)) if s.pick("bias", (False, True, True)) else None
    return s.add("Conv", [x, w, bias], (x.shape[0], filters, *counts_of(x, **window)), group=group, **window)


def conv(s: Sketch, x: Drawn) -> Drawn:
    window = any_window(s, x)
    group, filters = _groups(s, x, max(prod(window["kernel_shape"]) // prod(window["strides"]), 1))
    return convolve(s, x, group * filters, group, **window)


def _conv_transpose(s: Sketch, x: Drawn) -> Drawn:
    group, filters = _groups(s, x, 64)
    axes = []
    for axis in range(2 - x.rank, 0):
        kernel = s.pick(f"kernel {axis}", (1, 2, 3, 3, 4) if x.rank < 5 else (1, 2))
        stride, dilation = s.pick(f"stride {axis}", (1, 1, 2, 2, 3)), s.pick(f"dilation {axis}", (1, 1, 1, 2))
        extra = s.pick(f"output_padding {axis}", (0, *range(stride)))
        full = stride * (x.shape[axis] - 1) + extra + (kernel - 1) * dilation + 1
        before = s.pick(f"pad before {axis}", range(min(kernel, full)))
        after = s.pick(f"pad after {axis}", range(min(kernel, full - before)))
        axes.append((kernel, stride, dilation, extra, before, after, full - before - after))
    kernels, strides, dilations, extras, befores, afters, sizes = zip(*axes, strict=True)
    w = s.parameter("w", (x.shape[1], filters, *kernels), weight_scale(x.shape[1]))
    return s.add(
        "ConvTranspose",
        [x, w, s.addend("b", (group * filters,)) if s.rarely("bias") else None],
        (x.shape[0], group * filters, *sizes),
        group=group,
        kernel_shape=kernels,
        strides=strides,
        dilations=dilations,
        output_padding=extras,
        pads=befores + afters,
    )


def _pool(op: str, s: Sketch, x: Drawn) -> Drawn:
    window = any_window(s, x)
    if "pads" in window and "dilations" not in window and s.rarely("ceil_mode", 4):
        window["ceil_mode"] = 1
    counted = s.pick("count_include_pad", (None, 1)) if op == "AveragePool" else None
    return s.add(op, [x], (*x.shape[:2], *counts_of(x, **window)), count_include_pad=counted, **window)


def global_pool(op: str, s: Sketch, x: Drawn) -> Drawn:
    return s.add(op, [x], (*x.shape[:2], *(1,) * (x.rank - 2)))


cases.update(
    {
        "Conv": Layer(conv, IMAGE_RANKS, empty=BATCH_ONLY, most=65, scales=True),
        "ConvTranspose": Layer(_conv_transpose, IMAGE_RANKS, empty=BATCH_ONLY, most=33),
        **{
            op: Layer(partial(_pool, op), IMAGE_RANKS, -1, BATCH_ONLY, 130, scales=True)
            for op in ("MaxPool", "AveragePool")
        },
        **{
            op: Layer(partial(global_pool, op), IMAGE_RANKS, -1, BATCH_ONLY)
            for op in ("GlobalMaxPool", "GlobalAveragePool")
        },
    }
)
_PADDED = ({"kernel_shape": (3, 3), "pads": (1, 1, 1, 1)},)
probes.update(
    {
        "Conv": Probe(
            ((2, 5, 6, 6), (8, 5, 3, 3), (8,)),
            45,
            _PADDED,
            as_product=lambda a, b: {"x": b[None, :, :, None], "w": a[:, :, None, None]},
        ),
        "GlobalAveragePool": Probe(((8, 8, 7, 10),), 70, long=(2, 8, 1, 2071)),
        "AveragePool": Probe(((2, 8, 7, 7),), 9, _PADDED),
        "MaxPool": Probe(((2, 8, 7, 7),), 0, _PADDED),
    }
)
