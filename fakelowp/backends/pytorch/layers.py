"""Products, convolutions, pools and normalisations, as torch computes them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fakelowp.backends.pytorch.moves import padded
from fakelowp.backends.pytorch.pointwise import Operator
from fakelowp.errors import Unsupported
from fakelowp.graph.windows import Windows, place_windows


def _for_rank(family: str, x: Tensor) -> Operator:
    if not 3 <= x.ndim <= 5:
        raise Unsupported(f"torch has no {family} over {x.ndim - 2} axes")
    _require_data(x.shape[1:])
    return getattr(functional, f"{family}{x.ndim - 2}d")


def _require_data(sizes: Sequence[int]) -> None:
    if 0 in sizes:
        raise Unsupported("torch does not run this operator without channels that hold data")


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.ndim != 2:
        raise Unsupported("torch's addmm takes only matrices")
    a, b = a.T if transA else a, b.T if transB else b
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, alpha=alpha, beta=0 if c is None else beta)


def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **placing: Any,
) -> Tensor:
    convolve = _for_rank("conv", x)
    _require_data(w.shape)
    windows = place_windows(x.shape[2:], w.shape[2:], **placing)
    if windows.before == windows.after:
        return convolve(x, w, bias, windows.strides, windows.before, windows.dilations, group)
    return convolve(
        padded(x, windows.before, windows.after), w, bias, windows.strides, 0, windows.dilations, group
    )


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    convolve, rank = _for_rank("conv_transpose", x), x.ndim - 2
    _require_data(w.shape)
    if auto_pad.startswith("SAME"):
        raise Unsupported("torch has no SAME padding for a transposed convolution")
    full = convolve(x, w, bias, strides or 1, 0, output_padding or 0, group, dilations or 1)
    cut = [-amount for amount in pads or (0,) * 2 * rank]
    return padded(full, cut[:rank], cut[rank:])


def _pads_itself(windows: Windows) -> bool:
    fits = all(2 * amount <= size for amount, size in zip(windows.before, windows.kernel, strict=True))
    return fits and windows.before == windows.after


def _cropped(y: Tensor, windows: Windows) -> Tensor:
    """To torch, padding that we add is data, in which a window may start."""
    return y[(..., *map(slice, windows.counts))]


def _max_pool(x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **placing: Any) -> Tensor:
    pool, windows = _for_rank("max_pool", x), place_windows(x.shape[2:], kernel_shape, **placing)
    ceil_mode = any(windows.overhang)
    if _pads_itself(windows):
        return pool(x, windows.kernel, windows.strides, windows.before, windows.dilations, ceil_mode)
    after = [sum(pair) for pair in zip(windows.after, windows.overhang, strict=True)]
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    whole = padded(x, windows.before, after, lowest)
    return _cropped(pool(whole, windows.kernel, windows.strides, 0, windows.dilations), windows)


def _average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placing: Any
) -> Tensor:
    pool, windows = _for_rank("avg_pool", x), place_windows(x.shape[2:], kernel_shape, **placing)
    ceil_mode = any(windows.overhang)
    too_small = x.ndim == 5 and any(
        size < span for size, span in zip(x.shape[2:], windows.kernel, strict=True)
    )
    if max(windows.dilations) > 1:
        raise Unsupported("torch's average pool has no dilation")
    if _pads_itself(windows) and not too_small:
        return pool(x, windows.kernel, windows.strides, windows.before, ceil_mode, bool(count_include_pad))
    if too_small or not count_include_pad:
        raise Unsupported("torch's average pool pads both sides alike, by at most half the kernel")
    whole = padded(x, windows.before, windows.after)
    return _cropped(pool(whole, windows.kernel, windows.strides, 0, ceil_mode), windows)


def _global_pool(family: str) -> Operator:
    return lambda x: _for_rank(family, x)(x, 1)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    _require_data(x.shape[1:] or [0])
    # Training needs wide statistics for the conversion below, and torch wants one type for all four.
    alike = scale.dtype == mean.dtype == x.dtype and not training_mode
    wide = x.dtype if alike else torch.promote_types(x.dtype, torch.float32)
    parameters = scale.to(wide), bias.to(wide)
    running = [each.detach().to(wide, copy=True) for each in (mean, variance)]
    if not training_mode:
        return (torch.batch_norm(x, *parameters, *running, False, 0, epsilon, True),)
    count = x.numel() // x.shape[1]
    if count < 2:
        raise Unsupported("torch trains BatchNorm only on several values for each channel")
    # ONNX and MXNet weigh the old statistics by `momentum`, and torch the new ones. torch also keeps
    # the unbiased variance, so the running one is converted to that and back.
    unbiasing = count / (count - 1)
    running[1] *= unbiasing
    y = torch.batch_norm(x, *parameters, *running, True, 1 - momentum, epsilon, True)
    return y, running[0].to(mean.dtype), (running[1] / unbiasing).to(variance.dtype)


def _row_parameter(parameter: Tensor | None, row: Sequence[int]) -> Tensor | None:
    if parameter is None:
        return None
    if math.prod(parameter.shape[: -len(row)]) != 1:
        raise Unsupported("torch normalises every row with the same scale and bias")
    return parameter.reshape(parameter.shape[-len(row) :]).expand(row).contiguous()


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    row = x.shape[axis:]
    results = torch.native_layer_norm(x, row, _row_parameter(scale, row), _row_parameter(bias, row), epsilon)
    return results if results[1].dtype == torch.float32 else results[:1]  # ONNX's statistics are fp32


def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], _row_parameter(scale, x.shape[axis:]), epsilon)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    _require_data(x.shape)
    return torch.instance_norm(x, scale, bias, None, None, True, 0, epsilon, True)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    _require_data(x.shape[1:])
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    if softcap or (mask is not None and (is_causal or mask.shape[-1] != k.shape[-2])):
        raise Unsupported("torch's attention has no softcap, no short mask and no mask beside is_causal")
    packed = q.ndim == 3
    if packed:
        heads = q_num_heads, kv_num_heads, kv_num_heads
        q, k, v = (
            x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in zip((q, k, v), heads, strict=True)
        )
    y = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return y.transpose(1, 2).flatten(2) if packed else y


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
) -> Tensor:
    factors = [] if scales is None else scales.tolist()
    shape = [int(size * factor) for size, factor in zip(x.shape, factors, strict=False)]
    shape = shape if sizes is None else sizes.tolist()
    _require_data([*x.shape, *shape])
    grid = coordinate_transformation_mode
    if mode == "nearest":
        name = {("asymmetric", "floor"): "nearest"}.get((grid, nearest_mode))
    elif grid == "align_corners" or (grid.endswith("half_pixel") and min(shape[2:], default=0) > 1):
        names = {("linear", 3): "linear", ("linear", 4): "bilinear", ("linear", 5): "trilinear"}
        name = (names | ({("cubic", 4): "bicubic"} if cubic_coeff_a == -0.75 else {})).get((mode, x.ndim))
    else:
        name = None
    # With a scale that gives no whole size, torch and ONNX place the samples differently.
    whole = all((size * factor).is_integer() for size, factor in zip(x.shape, factors, strict=False))
    if not (name and whole and 3 <= x.ndim <= 5) or tuple(shape[:2]) != x.shape[:2]:
        raise Unsupported(f"torch has no such {mode} interpolation")
    corners = None if mode == "nearest" else grid == "align_corners"
    return functional.interpolate(x, shape[2:], mode=name, align_corners=corners)


LAYERS: dict[str, Operator] = {
    "MatMul": lambda a, b: torch.matmul(a, b),
    "Gemm": _gemm,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Attention": _attention,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": _global_pool("adaptive_max_pool"),
    "GlobalAveragePool": _global_pool("adaptive_avg_pool"),
    "Resize": _resize,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
}
