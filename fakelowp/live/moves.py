"""Translations of what a live program leaves to torch, but a recorded graph must have nodes for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fakelowp.live.translations import Translating, per_axis, pool, reduction


def _compare(op: str, c: Translating, a: Any, b: Any) -> Tensor:
    return c(op, a, b, dtype=torch.result_type(a, b))


def _bitwise(name: str, c: Translating, *operands: Any) -> Tensor:
    return c(name if c.dtype == torch.bool else f"Bitwise{name}", *operands)


def _quantifier(op: str, c: Translating, x: Tensor, *how: Any, **options: Any) -> Any:
    return reduction(op, c._replace(dtype=torch.int32), x.bool(), *how, **options)


def _index_of(op: str, c: Translating, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return c(op, x if dim is not None and x.ndim else x.flatten(), dtype=x.dtype, axis=dim or 0)


def _extreme(name: str, c: Translating, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    values = reduction(f"Reduce{name}", c, x, dim, keepdim)
    return values if dim is None else (values, _index_of(f"Arg{name}", c, x, dim))


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], Tensor, int]:
    """The axes that are indexed, the rows of indices, and where the result has those rows' axes."""
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    given = torch.broadcast_tensors(*(each.long() for each in indices if each is not None))
    return axes, torch.stack(given, -1), axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(each is not None and each.itemsize == 1 for each in indices)


def _index(c: Translating, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if _has_mask(indices):
        return NotImplemented
    axes, rows, start = _indexed(x, indices)
    if len(axes) == 1:
        return c("Gather", x, indices[start], axis=start)
    y = c("GatherND", x.movedim(axes, [*range(len(axes))]), rows)
    return y.movedim([*range(rows.ndim - 1)], [*range(start, start + rows.ndim - 1)])


def _index_put(c: Translating, x: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: Any) -> Any:
    if adds or _has_mask(indices):
        return NotImplemented
    axes, rows, start = _indexed(x, indices)
    front, ahead = [*range(len(axes))], [*range(rows.ndim - 1)]
    rest = (moved := x.movedim(axes, front)).shape[len(axes) :]
    values = values.expand(*rest[:start], *rows.shape[:-1], *rest[start:])
    return c("ScatterND", moved, rows, values.movedim([start + each for each in ahead], ahead)).movedim(
        front, axes
    )


def _pad(mode: str, c: Translating, x: Tensor, pads: Sequence[int], *value: float) -> Any:
    both = [*pads, *[0] * (2 * x.ndim - len(pads))]
    return c("Pad", x, (*both[-2::-2], *both[::-2]), *value, mode=mode) if min(both) >= 0 else NotImplemented


def _flip(c: Translating, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = c("Gather", x, np.arange(x.shape[dim])[::-1].copy(), axis=dim)
    return x


def _max_pool(rank: int, c: Translating, x: Tensor, kernel: Any, *rest: Any) -> Any:
    defaults: tuple[Any, ...] = ((), 0, 1, False)
    stride, padding, dilation, ceil_mode = rest + defaults[len(rest) :]
    how = {"dilations": per_axis(dilation, rank), "ceil_mode": int(ceil_mode)}
    return pool("MaxPool", rank, c, x, kernel, stride, padding, **how), None


def _nearest(is_exact: bool, c: Translating, x: Tensor, sizes: Sequence[int], *factors: Any) -> Tensor:
    """torch is asked which input each output copies, since its rounding decides."""
    given, sources = x.shape[2:], []
    for axis, size in enumerate(given):
        places = torch.arange(size, dtype=torch.float32).reshape(-1, *[1] * (len(given) - axis - 1))
        taken = c.func(places.expand(1, 1, *given), sizes, *factors)[0, 0].movedim(axis, 0)
        sources.append(taken.reshape(len(taken), -1)[:, 0].long())
    axes = zip(sources, given, sizes, strict=True)
    if all(source.equal((2 * torch.arange(m) + is_exact) * n // (2 * m)) for source, n, m in axes):
        grid, rounding = ("half_pixel", "round_prefer_ceil") if is_exact else ("asymmetric", "floor")
        how = {"coordinate_transformation_mode": grid, "nearest_mode": rounding}
        return c("Resize", x, None, None, (*x.shape[:2], *sizes), **how)
    for axis, source in enumerate(sources, 2):
        x = c("Gather", x, source, axis=axis)
    return x


_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
MOVES: dict[str, Callable[..., Any]] = {
    **{name: partial(_compare, op) for name, op in _COMPARISONS.items()},
    **{
        f"{kind}_{op.lower()}": partial(_bitwise, op)
        for kind in ("logical", "bitwise")
        for op in ("And", "Or", "Xor", "Not")
    },
    "ne": lambda c, a, b: ~(a == b),
    "isnan": lambda c, x: c("IsNaN", x, dtype=x.dtype),
    "isinf": lambda c, x: c("IsInf", x, dtype=x.dtype),
    "sign": lambda c, x: c("Sign", x),
    "any": partial(_quantifier, "ReduceMax"),
    "all": partial(_quantifier, "ReduceMin"),
    "argmax": partial(_index_of, "ArgMax"),
    "argmin": partial(_index_of, "ArgMin"),
    "max": partial(_extreme, "Max"),
    "min": partial(_extreme, "Min"),
    "topk": lambda c, x, k, dim=-1, largest=True, *_: c(
        "TopK", x, (k,), results=2, axis=dim, largest=int(largest)
    ),
    "where": lambda c, *operands: c("Where", *operands),
    "masked_fill": lambda c, x, mask, value: c("Where", mask, value, x),
    "cat": lambda c, parts, dim=0: c("Concat", *(each for each in parts if each.numel()), axis=dim),
    "repeat": lambda c, x, times: c("Tile", x[(None,) * (len(times) - x.ndim)], tuple(times)),
    "flip": _flip,
    "tril": lambda c, x, diagonal=0: c("Trilu", x, np.array(diagonal), upper=0),
    "triu": lambda c, x, diagonal=0: c("Trilu", x, np.array(diagonal)),
    "embedding": lambda c, table, indices, *_: c("Gather", table, indices),
    "index_select": lambda c, x, dim, indices: c("Gather", x, indices, axis=dim),
    "gather": lambda c, x, dim, indices, **_: c("GatherElements", x, indices, axis=dim),
    "scatter": lambda c, x, dim, indices, source, reduce=None: (
        c("ScatterElements", x, indices, torch.as_tensor(source).expand(indices.shape), axis=dim)
        if not reduce
        else NotImplemented
    ),
    **dict.fromkeys(("index", "unsafe_index"), _index),
    **dict.fromkeys(("index_put", "index_put_impl", "unsafe_index_put"), _index_put),
    "constant_pad_nd": partial(_pad, "constant"),
}
for _rank in (1, 2, 3):
    MOVES[f"reflection_pad{_rank}d"] = partial(_pad, "reflect")
    MOVES[f"replication_pad{_rank}d"] = partial(_pad, "edge")
    MOVES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    MOVES[f"upsample_nearest{_rank}d"] = partial(_nearest, False)
    MOVES[f"upsample_nearest_exact{_rank}d"] = partial(_nearest, True)
