"""Translations of the calls that add into chosen places."""

import math
from typing import Any

import torch
from torch import Tensor

from fakelowp.live.translations import Translating, translates


def accumulated(x: Tensor, places: Tensor, terms: Tensor, combine: Any = torch.add) -> Tensor:
    """Joins each term to the element of x at its row-major place, in order, as atomic additions would."""
    total = x.flatten().clone()
    places, order = places.flatten().sort(stable=True)
    turns, by_turn = (torch.arange(len(places)) - torch.searchsorted(places, places)).sort(stable=True)
    counts = turns.bincount().tolist()
    for at, term in zip(
        places[by_turn].split(counts), terms.flatten()[order[by_turn]].split(counts), strict=True
    ):
        total[at] = combine(total[at], term)
    return total.reshape(x.shape)


def places_of(x: Tensor) -> Tensor:
    return torch.arange(math.prod(x.shape)).reshape(x.shape)


@translates("index_put", "index_put_impl", "unsafe_index_put")
def _index_add(c: Translating, x: Tensor, indices: Any, values: Tensor, *_: Any) -> Tensor:
    places = torch.ops.aten.index(places_of(x), indices)
    return accumulated(x, places, values.expand(places.shape) if values.ndim <= places.ndim else values)


@translates("scatter_add", "scatter", "scatter_reduce")
def _scatter(
    c: Translating,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str = "sum",
    include_self: bool = True,
) -> Any:
    source = source if isinstance(source, Tensor) else torch.full(index.shape, source, dtype=x.dtype)
    terms = torch.atleast_1d(source)[tuple(map(slice, index.shape))]
    multiplies = reduce in ("prod", "multiply")
    places = places_of(x).gather(dim, index)
    start = x if include_self else x.scatter(dim, index, int(multiplies))
    total = accumulated(start, places, terms, torch.mul if multiplies else torch.add)
    if reduce != "mean":
        return total
    return total / (places.flatten().bincount(minlength=x.numel()).reshape(x.shape) + include_self).clamp(
        min=1
    )


translates("put")(lambda c, x, index, values, _: accumulated(x, places_of(x).take(index), values))


@translates("index_reduce")
def _index_reduce(
    c: Translating, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any, **more: Any
) -> Any:
    along = index.long().reshape(-1, *[1] * (x.ndim - 1 - dim % max(x.ndim, 1))).expand(source.shape or [1])
    return _scatter(c, x, dim, along.reshape(source.shape), source, *how, **more)


def _bags(ids: Tensor, starts: Tensor) -> Tensor:
    return torch.searchsorted(starts, torch.arange(len(ids), dtype=starts.dtype), right=True) - 1


@translates("embedding_bag", "embedding_bag_forward_only")
def _embedding_bag(c: Translating, table: Tensor, ids: Tensor, starts: Tensor, *rest: Any) -> Any:
    _, mode, _, weights, _, padding = rest + (False, 0, False, None, False, -1)[len(rest) :]
    theirs = c.mode.on_torch_alone(c.func, (table, ids, starts, *rest), {})
    if mode == 2:  # the maximum
        return theirs
    bags = _bags(ids, starts)
    kept = (ids != padding) & (bags < len(theirs[0]))
    rows, bags = table[ids[kept]].to(c.wide), bags[kept]
    rows = rows if weights is None else rows * weights[kept, None]
    sums = torch.zeros_like(theirs[0], dtype=c.wide).index_put((bags,), rows, accumulate=True)
    return sums / bags.bincount(minlength=len(sums)).clamp(min=1)[:, None] if mode else sums, *theirs[1:]


@translates("embedding_bag_backward")
def _embedding_bag_backward(c: Translating, dy: Tensor, ids: Tensor, starts: Tensor, *rest: Any) -> Any:
    _, sizes, _, count, by_frequency, mode, is_sparse, weights, *padding = rest
    if by_frequency or is_sparse or mode == 2:
        return NotImplemented
    rows = (dy / sizes[: len(dy), None].clamp(min=1) if mode else dy)[_bags(ids, starts)]
    rows = rows if weights is None else rows * weights[:, None]
    return torch.ops.aten.embedding_dense_backward(rows, ids, count, (*padding, -1)[0], False)
