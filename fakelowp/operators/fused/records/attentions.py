"""Bodies of ONNX Runtime's fused attentions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.builder import Builder
from fakelowp.operators.bodies import part
from fakelowp.operators.fused.records.layers import DATA, INDEX, SUMS, UNKNOWN_SHAPE, biased, fused


def _by_head(b: Builder, x: str, heads: int) -> str:
    return b("Transpose", b("Reshape", x, [0, 0, heads, -1]), perm=(0, 2, 1, 3))


def _attend(b: Builder, *inputs: str, scale: float = 0, **how: Any) -> list[str]:
    """From heads that are apart, to a result whose heads are joined, and the keys and values so far."""
    y, *present = b.several(3, "Attention", *inputs, scale=scale or None, step="attention", **how)
    return [b("Reshape", b("Transpose", y, perm=(0, 2, 1, 3)), [0, 0, -1]), *present]


def _padding(mask: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Which scores a mask leaves out. A vector has each row's end, and then perhaps its start."""
    batch, places = len(keys[0]), np.arange(sum(each.shape[2] for each in keys))
    if mask.shape in ((batch,), (2 * batch,)):
        starts = mask[batch:, None] if mask.size > batch else 0
        mask = (starts <= places) & (places < mask[:batch, None])
    if mask.ndim not in (2, 3):
        raise Unsupported(f"it has a mask of shape {list(mask.shape)}, which only GPU kernels take")
    return (mask <= 0).reshape(batch, 1, -1, mask.shape[-1])


def _masked(
    b: Builder,
    qkv: Sequence[str],
    mask: str,
    bias: str,
    past: Sequence[str],
    *,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    scale: float = 0,
) -> list[str]:
    if mask:
        fill = b("Where", b.host(_padding, mask, qkv[1], *filter(None, past[:1])), mask_filter_value, 0)
        bias = biased(b, fill, bias)
    return _attend(b, *qkv, bias, *past, is_causal=unidirectional, scale=scale)


def self_attention(
    b: Builder,
    projected: str,
    mask: str,
    past: str,
    bias: str,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **how: Any,
) -> list[str]:
    parts = b.several(3, "Split", projected, qkv_hidden_sizes or "", axis=2, num_outputs=3)
    pasts = [b("Gather", past, np.array(at)) for at in (0, 1) if past]
    y, *present = _masked(b, [_by_head(b, each, num_heads) for each in parts], mask, bias, pasts, **how)
    return [y, b("Concat", *(b("Unsqueeze", each, [0]) for each in present), axis=0)]


ATTENTION = UNKNOWN_SHAPE | {
    "neutral": {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0}
}


@fused("Attention", SUMS, roles=(DATA, DATA, DATA, INDEX, DATA), **ATTENTION)
def _attention(
    b: Builder,
    x: str,
    w: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    scores_bias: str = "",
    **how: Any,
) -> list[str]:
    return self_attention(b, b("Gemm", x, w, bias, step="projected"), mask, past, scores_bias, **how)


@fused("MultiHeadAttention", SUMS, roles=(*[DATA] * 4, INDEX, DATA), **UNKNOWN_SHAPE)
def _multi_head(
    b: Builder,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    mask: str = "",
    scores_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *,
    num_heads: int,
    **how: Any,
) -> list[str]:
    if not value:
        raise Unsupported("its keys and values are packed, which only GPU kernels take")
    size = b.shape(query)[2]
    biases = [bias and part(b, bias, 0, *ends) for ends in ((0, size), (size, 2 * size), (2 * size,))]
    qkv = [
        x if b.rank(x) == 4 else _by_head(b, biased(b, x, each), num_heads)
        for x, each in zip((query, key, value), biases, strict=True)
    ]
    return _masked(b, qkv, mask, scores_bias, (past_key, past_value), **how)


@fused("RotaryEmbedding", roles=(DATA, INDEX, DATA), neutral={"is_packed_batching": 0, "scale": 1.0})
def _rotary(
    b: Builder,
    x: str,
    places: str,
    cos: str,
    sin: str,
    *,
    num_heads: int = 0,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
) -> str:
    shape = b.shape(x)
    if b.rank(places) < 2:  # that of the first token
        places = b("Add", places, np.tile(np.arange(shape[-2]), (shape[0], 1)))
    heads = (num_heads or shape[2] // (2 * b.shape(cos)[1])) if len(shape) == 3 else None
    how = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim, "num_heads": heads}
    return b("RotaryEmbedding", x, cos, sin, places, step="rotated", **how)


@fused(
    "GroupQueryAttention",
    SUMS,
    roles=(*[DATA] * 5, INDEX, INDEX, DATA, DATA, INDEX, DATA),
    ignores=("qk_norm_epsilon",),
    neutral={
        "causal": 1,
        "qk_output": 0,
        "sliding_window_cache": 0,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
    },
    **UNKNOWN_SHAPE,
)
def _group_query(
    b: Builder,
    query: str,
    key: str,
    value: str,
    past_key: str,
    past_value: str,
    last: str,
    total: str,
    cos: str = "",
    sin: str = "",
    given_places: str = "",
    bias: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    scale: float = 0,
    softcap: float = 0,
) -> list[str]:
    if smooth_softmax > 0:
        raise Unsupported("it has smooth_softmax")
    count, length, ends = b.shape(query)[1], b.value(total).item(), b.value(last).reshape(-1, 1) + 1
    heads = (num_heads, kv_num_heads, kv_num_heads)
    if key:
        q, k, v = map(partial(_by_head, b), (query, key, value), heads)
    else:
        q, k, v = b.several(3, "Split", _by_head(b, query, sum(heads)), heads, axis=1)
    places = (ends - count) * (count < length) + np.arange(count)  # a first prompt is padded on the right
    if not 0 <= places.min() <= places.max() < length:
        raise Error(f"seqlens_k does not suit {count} new tokens among {length}")
    if do_rotary:
        how = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * b.shape(cos)[1]}
        q, k = (
            b("RotaryEmbedding", x, cos, sin, given_places or places, step="rotated", **how) for x in (q, k)
        )
    room = max(length, b.shape(past_key)[2] if past_key else 0)
    keys, caches = np.arange(room), []
    for past, new in ((past_key, k), (past_value, v)):
        cache = b("Pad", past or new, [0, room - (b.shape(past)[2] if past else count)], "", [2])
        written = b("TensorScatter", cache, new, places[:, 0])
        caches.append(b("Where", (keys <= places[:, -1:])[:, None, :, None], written, 0))
    behind = places[:, None, :, None] - keys
    allowed = (
        (behind >= 0)
        & (keys < ends[:, None, None])
        & ((behind < local_window_size) | (local_window_size < 0))
    )
    mask = b.constant(allowed[..., :length])
    mask = b("Where", mask, part(b, bias, 3, 0, length), -np.inf) if bias else mask
    filled = (part(b, each, 2, 0, length) for each in caches)
    return [_attend(b, q, *filled, mask, scale=scale, softcap=softcap)[0], *caches]
