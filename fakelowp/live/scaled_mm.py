"""`torch._scaled_mm` and `torch.nn.functional.scaled_mm`, as cuBLASLt computes them."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fakelowp.emulator.direct import multiply_codes
from fakelowp.errors import Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.live.nodes import array_of, numpy_dtype
from fakelowp.live.translations import Translating, translates
from fakelowp.profiles.formats import FORMATS, Format, format_of

_FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _element(x: Tensor) -> Format:
    format = FORMATS["e2m1"] if x.dtype == torch.float4_e2m1fn_x2 else format_of(numpy_dtype(x.dtype))
    if not format or x.itemsize != 1 or x.ndim != 2:
        raise Unsupported(f"_scaled_mm multiplies matrices of fp8 or fp4, not {x.dtype} {list(x.shape)}")
    return format


def _codes(x: Tensor) -> Tensor:
    """In float32, with terms along the last axis. A byte of fp4 has the earlier term in its low half."""
    if x.dtype != torch.float4_e2m1fn_x2:
        return x.float()
    pairs = x.view(torch.uint8).long()
    return torch.from_numpy(_FP4_VALUES)[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]


def _scales(scale: Tensor, x: Tensor, count: int, is_swizzled: bool) -> tuple[str, Tensor]:
    """The format that a scale's type and shape stand for, and each row's scales."""
    element, rows = _element(x), len(x)
    if scale.dtype == torch.float32:
        if scale.numel() == 1 or (scale.numel() == rows and scale.shape[1:] in ((), (1,))):
            return f"{element}@row", scale.reshape(-1, 1)
        groups = -(-count // 128)
        for height in (1, 128):
            if scale.ndim == 2 and len(scale) == -(-rows // height) and 0 <= scale.shape[1] - groups < 4:
                return f"{element}@128", scale.repeat_interleave(height, 0)[:rows, :groups]
    elif scale.dtype in (torch.float8_e8m0fnu, torch.float8_e4m3fn):
        is_mx = scale.dtype == torch.float8_e8m0fnu
        name = f"mxfp{1 + element.exponent_bits + element.mantissa_bits}_{element}" if is_mx else "nvfp4"
        groups, values = -(-count // (32 if is_mx else 16)), scale.float().abs()
        down, across = -(-rows // 128), -(-groups // 4)
        if is_swizzled and scale.numel() == down * across * 512:  # in tiles of 128 rows by 4 scales
            tiles = values.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
            return name, tiles.reshape(down * 128, across * 4)[:rows, :groups]
        if scale.numel() == rows * groups:
            return name, values.reshape(rows, groups)
    raise Unsupported(f"_scaled_mm cannot scale {rows} rows of {count} by {scale.dtype} {list(scale.shape)}")


def _scaled_sums(
    c: Translating, a: Tensor, b: Tensor, scales: Sequence[Tensor], swizzled: bool, fast: bool
) -> Tensor:
    """Both operands have terms along the last axis, and so have their scales."""
    elements, codes = [_element(a), _element(b)], [_codes(a), _codes(b)]
    if (count := codes[0].shape[1]) != codes[1].shape[1]:
        raise RuntimeError(
            f"_scaled_mm cannot multiply rows of {count} terms by columns of {codes[1].shape[1]}"
        )
    formats, own = zip(
        *(_scales(s, x, count, swizzled) for s, x in zip(scales, (a, b), strict=True)), strict=True
    )
    by_rows, has_unit = all(each.endswith("@row") for each in formats), bool(c.mode.profile.tensor_cores)
    promotion = c.mode.profile.arithmetic().promotion
    knobs: dict[str, Any] = {
        "promotion": 0 if fast else 128 if promotion is None else promotion,
        "exempt": "",
    }
    knobs |= zip(("activations", "weights"), elements if by_rows else formats, strict=True)
    profile = c.mode.follow(
        cast="declared", **(knobs if has_unit else {"activations": "format", "weights": "format"})
    )
    arithmetic = profile.arithmetic("MatMul", FORMATS["fp32"])
    if has_unit and not arithmetic.native:
        raise Unsupported(
            f"cannot emulate _scaled_mm: {c.mode.profile} has no unit for {' by '.join(formats)}"
        )
    if by_rows:
        sums, scale = c("MatMul", codes[0], codes[1].T, dtype=torch.float32, weight=None), own[0] * own[1].T
        scaled = sums * scale
        return torch.where((scaled == 0) & ((sums == 0) | (scale == 0)), 0.0, scaled)  # an exact zero is +0
    if has_unit:
        given = [(array_of(x), array_of(s.expand(len(x), -1))) for x, s in zip(codes, own, strict=True)]
        c.mode.narrow += 1
        return torch.from_numpy(np.array(default_flags(multiply_codes)(given[0], given[1], arithmetic)))
    sizes = [
        count if each.endswith("@row") else 128 if "@" in each else 16 if each == "nvfp4" else 32
        for each in formats
    ]
    left, right = (
        x * s.repeat_interleave(size, 1)[:, :count] for x, s, size in zip(codes, own, sizes, strict=True)
    )
    return left @ right.T


def _stored(y: Tensor, bias: Tensor | None, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = y if bias is None else y + bias.float()
    if dtype.itemsize == 1:  # other results ignore their scale
        y = (y if scale is None else y * scale.reshape(())).clamp(
            -torch.finfo(dtype).max, torch.finfo(dtype).max
        )
    return y.to(dtype)


def _terms_last(scale: Tensor) -> Tensor:
    return scale.T if scale.dtype == torch.float32 and scale.ndim == 2 else scale


@translates("scaled_mm")
def _scaled_mm(
    c: Translating,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    y = _scaled_sums(c, a, b.T, (scale_a, _terms_last(scale_b)), True, use_fast_accum)
    return _stored(y, bias, scale_result, out_dtype or a.dtype)


@translates("scaled_mm_v2")
def _scaled_mm_v2(c: Translating, a: Tensor, b: Tensor, *arguments: Any) -> Any:
    """The recipes are told by the scales' shapes, which for blocks of 128 are laid out otherwise here."""
    scale_a, _, swizzle, scale_b, _, _, bias, out_dtype, *rest = arguments
    contracted, fast = rest[0] if rest else [], any(rest[1:])
    first, second = scale_a[0], _terms_last(scale_b[0])
    is_in_128s = any(
        each.dtype == torch.float32 and each.numel() not in (1, len(x))
        for each, x in ((first, a), (second, b.T))
    )
    if is_in_128s or [*contracted] not in ([], [1, 0]):
        return NotImplemented
    y = _scaled_sums(c, a, b.T, (first, second), any(swizzle), fast)
    return _stored(y * (scale_a[1] * scale_b[1]) if scale_a[1:] else y, bias, None, out_dtype or a.dtype)
