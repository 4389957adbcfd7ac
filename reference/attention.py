"""Attention, as ONNX decomposes it."""

from typing import Any, NamedTuple

import numpy as np

from fakelowp.reference.activations import softmax
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import dot
from fakelowp.reference.unit import Unit, operator


class Heads(NamedTuple):
    """Tensors with the axes batch, head, sequence and size, and masks that broadcast to the scores."""

    query: Array
    key: Array  # for each query head
    value: Array
    present_key: Array
    present_value: Array
    bias: Array | None  # a float mask, to be added to the scores
    allowed: Array  # the other scores become -inf
    unattended: Array  # the rows with no key left, whose probabilities are +0


def heads_of(
    q: Array, k: Array, v: Array, *rest: Any, q_num_heads: int, kv_num_heads: int, **window: int
) -> Heads:
    mask, past_key, past_value, lengths = (*rest, *[None] * 4)[:4]
    if q.ndim == 3:
        counts = q_num_heads, kv_num_heads, kv_num_heads
        q, k, v = (np.stack(np.split(x, count, 2), 1) for x, count in zip((q, k, v), counts, strict=True))
    new = k.shape[2]
    if past_key is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    # Each batch has this many keys, and its first query stands at this one.
    spans = [(keys, keys - new)] if lengths is None else [(each, each - queries) for each in lengths.tolist()]
    allowed = np.zeros((len(spans), 1, queries, keys), bool)
    for batch, (length, first) in enumerate(spans):
        for query in range(queries):
            allowed[batch, 0, query, _visible(first + query, length, **window)] = True
    bias = None
    if mask is not None:
        given = np.atleast_1d(mask).shape[-1]
        allowed[..., given:] = False
        whole = np.zeros((*mask.shape[:-1], keys), mask.dtype)
        whole[..., :given] = mask
        allowed, bias = (allowed & whole, None) if mask.dtype == bool else (allowed, whole)
    unattended = (~allowed if bias is None else ~allowed | (bias == -np.inf)).all(axis=-1, keepdims=True)
    groups = [head * k.shape[1] // heads for head in range(heads)]
    return Heads(q, k[:, groups], v[:, groups], k, v, bias, allowed, np.asarray(unattended))


def _visible(place: int, length: int, is_causal: int, left_window_size: int, right_window_size: int) -> slice:
    start = place - left_window_size if left_window_size >= 0 else 0
    ahead = 0 if is_causal else right_window_size
    return slice(max(start, 0), max(min(place + ahead + 1, length) if ahead >= 0 else length, 0))


def like_query(y: Array, rank: int) -> Array:
    """A query of rank 3 has its heads side by side."""
    return np.concatenate([*y.swapaxes(0, 1)], 2) if rank == 3 else y


@operator("Attention")
def attention(
    unit: Unit,
    *inputs: Any,
    scale: float | None,
    softcap: float,
    qk_matmul_output_mode: int,
    softmax_precision: int | None,
    **arrangement: Any,
) -> tuple[Array, ...]:
    R, heads = unit.result, heads_of(*inputs, **arrangement)
    query, key = heads.query, heads.key.swapaxes(2, 3)
    scale = 1 / np.sqrt(query.shape[3]) if scale is None else scale
    if softmax_precision == 1:  # ONNX's code for float32
        scores = unit.mul(unit.step(dot(unit, query, key)), unit.scalar(scale))
    else:
        root = unit.scalar(np.sqrt(scale))
        scores = unit.step(dot(unit, R(unit.mul(query, root)), R(unit.mul(key, root))))
    capped = unit.mul(softcap, unit.call(np.tanh, unit.div(scores, softcap))) if softcap > 0 else scores
    masked = np.where(heads.allowed, capped if heads.bias is None else unit.add(capped, heads.bias), -np.inf)
    probabilities = np.where(heads.unattended, 0, softmax(unit, masked, axis=-1))
    y = R(dot(unit, probabilities, heads.value))
    exposed = (scores, capped, masked, probabilities)[qk_matmul_output_mode]
    return like_query(y, inputs[0].ndim), heads.present_key, heads.present_value, R(exposed)
