"""Attention, as ONNX decomposes it."""

import math
from functools import partial
from typing import Any

import numpy as np

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.sums import dot
from fakelowp.emulator.tensors import ZERO, Tensor, literal, on_host, readable
from fakelowp.operators.activations.lowering import softmax
from fakelowp.operators.attention import geometry


def _after(past: Tensor | None, x: Tensor) -> Tensor:
    if not past:
        return x
    joined = on_host(lambda *parts: np.concatenate([*map(readable, parts)], axis=2), past, x)
    return Tensor.of(joined, x.rounding if x.rounding == past.rounding else None)


@lowers("Attention")
def attention(
    s: Steps,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    scale: float | None,
    softcap: float,
    q_num_heads: int,
    kv_num_heads: int,
    qk_matmul_output_mode: int,
    softmax_precision: int | None,
    **window: Any,
) -> tuple[Tensor, ...]:
    if packed := query.ndim == 3:
        query = query.moved(geometry.split_heads, q_num_heads)
        key, value = (x.moved(geometry.split_heads, kv_num_heads) for x in (key, value))
    presents = _after(past_key, key.computed()), _after(past_value, value.computed())
    sizes: dict[str, Any] = {
        "queries": query.shape[2],
        "keys": presents[0].shape[2],
        "past": past_key.shape[2] if past_key else 0,
    }
    key, value = (x.moved(geometry.share_heads, query.shape[1]) for x in presents)
    allowed, unattended, *bias = map(
        Tensor.of, on_host(partial(geometry.masks, **sizes, **window), mask, lengths)
    )
    factor = float(1 / np.sqrt(query.shape[3]) if scale is None else scale)
    if softmax_precision == 1:  # ONNX's code for float32, which fused kernels work in
        scores = s.mul(s.step(dot(s, query, key.transpose((0, 1, 3, 2)), 2)), factor)
    else:  # the scale's root belongs to the graph, like a weight, and is applied to each side
        query, key = (s.result(s.mul(x, float(np.sqrt(factor)))) for x in (query, key))
        scores = s.step(dot(s, query, key.computed().transpose((0, 1, 3, 2)), 2))
    scores = s.kept("scores", scores)
    capped = s.mul(softcap, s.function("tanh", s.div(scores, softcap))) if softcap > 0 else scores
    biased = s.add(capped, *bias) if bias else capped
    masked = s.kept("masked", s.where_less(ZERO, allowed, biased, literal(-math.inf)))
    probabilities = s.named(
        "probabilities", s.where_less(ZERO, unattended, ZERO, softmax(s, masked, axis=-1))
    )
    y = s.result(dot(s, probabilities, value, 2))
    exposed = (scores, capped, masked, probabilities)[qk_matmul_output_mode]
    return y.moved(geometry.merge_heads) if packed else y, *presents, s.result(exposed)
