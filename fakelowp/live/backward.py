"""Translations of the calls in training that torch cannot decompose."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fakelowp.live.scatters import accumulated, places_of
from fakelowp.live.translations import TRANSLATIONS, Translating, attention, per_axis, translates

aten = torch.ops.aten


@translates("convolution_backward")
def _convolution(c: Translating, dy: Tensor, x: Tensor, w: Tensor, _: Any, *placing: Any) -> Any:
    (*geometry, transposed, _, groups, wanted), rank = placing, x.ndim - 2
    strides, pads, dilations = (per_axis(each, rank) for each in geometry)
    small, large = (x, dy) if transposed else (dy, x)
    dx = dw = None
    if wanted[0]:
        axes = zip(large.shape[2:], small.shape[2:], w.shape[2:], strides, pads, dilations, strict=True)
        unreached = [
            0 if transposed else n + 2 * p - (m - 1) * s - d * (k - 1) - 1 for n, m, k, s, p, d in axes
        ]
        dx = aten.convolution(dy, w, None, strides, pads, dilations, not transposed, unreached, groups)
        dx = dx[(..., *map(slice, x.shape[2:]))]
    if wanted[1]:  # a convolution in which the batch is the channels, and the strides are the dilations
        stacked = large.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        dw = aten.convolution(
            stacked, small.transpose(0, 1), None, dilations, pads, strides, False, [0], groups
        )
        dw = dw.transpose(0, 1)[(..., *map(slice, w.shape[2:]))]
    return dx, dw, dy.sum([0, *range(2, dy.ndim)]) if wanted[2] else None


@translates("scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(
    c: Translating, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, *how: Any, **options: Any
) -> Any:
    """As flash attention does it: the products are narrow, and what lies between them is float32."""
    p = attention(c, q, k, v, how[2], **options, results=4, qk_matmul_output_mode=3)[3]
    scale, shared = options.get("scale") or q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(shared, 1) for x in (k, v))
    ds = (p * ((dy @ v.mT).to(c.wide) - (dy.to(c.wide) * y).sum(-1, keepdim=True)) * scale).to(c.dtype)
    dk, dv = ds.mT @ q, p.mT @ dy
    return ds @ k, *(x.unflatten(1, (-1, shared)).sum(2) if shared > 1 else x for x in (dk, dv))


def _pooled_back(rank: int, c: Translating, dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """The backward of a pool that chose one input for each output."""
    places = places_of(x).flatten(-rank).gather(-1, rest[-1].flatten(-rank))
    return accumulated(torch.zeros_like(x), places, dy)


def _resampled_back(
    forward: Any, rank: int, c: Translating, dy: Tensor, shape: Sequence[int], *rest: Any
) -> Tensor:
    """The backward of a linear map of each spatial axis, whose matrix is its result for unit vectors."""
    sizes, dx = shape[-rank:], dy.to(c.wide)

    def response(x: Tensor) -> Tensor:
        return c.mode.on_torch_alone(forward, (x.expand(1, -1, *sizes).contiguous(), *rest), {})[0]

    corner = response(torch.ones(1, 1, *[1] * rank, dtype=c.wide)).flatten()[0].item()
    for axis, size in enumerate(sizes):
        units = torch.eye(size, dtype=c.wide).reshape(1, size, *[1] * axis, size, *[1] * (rank - axis - 1))
        matrix = response(units).movedim(axis + 1, -1).reshape(size, -1, dy.shape[axis - rank])[:, 0]
        dx = (dx.movedim(axis - rank, -1) @ (matrix / corner if axis else matrix).T).movedim(-1, axis - rank)
    return dx


def _pool_back(forward: Any, rank: int, c: Translating, dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    sizes = [dy.shape[-rank:]] * ("adaptive" in forward.__name__)
    return _resampled_back(forward, rank, c, dy, x.shape, *sizes, *rest)


def _upsample_back(
    forward: Any, rank: int, c: Translating, dy: Tensor, sizes: Any, shape: Any, *rest: Any
) -> Tensor:
    return _resampled_back(forward, rank, c, dy, shape, sizes, *rest)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in (
        f"upsample_{_linear}",
        "upsample_nearest",
        "_upsample_nearest_exact",
        *["upsample_bicubic"] * (_rank == 2),
    ):
        _forward = getattr(aten, f"{_name}{_rank}d").default
        TRANSLATIONS[f"{_name.strip('_')}{_rank}d_backward"] = partial(_upsample_back, _forward, _rank)
for _rank in (2, 3):
    for _name in (f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d"):
        TRANSLATIONS[f"{_name.strip('_')}_backward"] = partial(
            _pool_back, getattr(aten, _name).default, _rank
        )
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        TRANSLATIONS[f"{_name.format(_rank)}_backward"] = partial(_pooled_back, _rank)


def _edge_padded_back(forward: Any, c: Translating, dy: Tensor, x: Tensor, pads: Sequence[int]) -> Tensor:
    return accumulated(torch.zeros_like(x), forward(places_of(x), pads), dy)


for _name in (f"replication_pad{rank}d" for rank in (1, 2, 3)):
    TRANSLATIONS[f"{_name}_backward"] = partial(_edge_padded_back, getattr(aten, _name))


@translates("weight_norm_interface_backward")
def _weight_norm(c: Translating, dw: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    dw, direction = dw.to(c.wide), v.to(c.wide) / norms
    dg = (dw * direction).sum_to_size(norms.shape)
    return g / norms * (dw - direction * dg), dg
