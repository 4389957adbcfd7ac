"""Attention's record."""

from typing import Any

from fakelowp.errors import Error
from fakelowp.graph.shapes import Shape, require_broadcast
from fakelowp.operators.products.records import PRODUCT
from fakelowp.records import Role, Trait, record


def _by_head(shape: Shape, heads: int | None) -> Shape:
    if len(shape) == 4:
        return shape
    if not heads or heads < 0 or shape[2] % heads:
        raise Error(f"inputs of rank 3 need q_num_heads and kv_num_heads that divide their size, {shape[2]}")
    return shape[0], heads, shape[1], shape[2] // heads


def _check(*inputs: Any, q_num_heads: int, kv_num_heads: int, qk_matmul_output_mode: int, **_: Any) -> None:
    shapes: list[Any] = [None if x is None else x.shape for x in (*inputs, *[None] * 4)]
    q, k, v, mask, past_key, past_value, lengths = shapes[:7]
    if qk_matmul_output_mode not in range(4):
        raise Error(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    if {len(q), len(k), len(v)} not in ({3}, {4}):
        raise Error("the query, key and value must all have rank 3, or all rank 4")
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    if k[:3] != v[:3] or (k[0], k[3]) != (q[0], q[3]) or q[1] % (k[1] or 1):
        raise Error(f"heads of shapes {list(q)}, {list(k)} and {list(v)} do not go together")
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise Error("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if lengths not in (None, q[:1]):
        raise Error(f"nonpad_kv_seqlen must have shape [{q[0]}], not {list(lengths)}")
    if mask:  # a short one leaves the later keys out
        keys = k[2] + (past_key[2] if past_key else 0)
        require_broadcast("the mask", (*mask[:-1], max(mask[-1], keys)), (*q[:3], keys))


record(
    "Attention",
    PRODUCT | Trait.ROUNDS_INSIDE,
    attributes={
        **dict.fromkeys(("scale", "q_num_heads", "kv_num_heads", "softmax_precision")),
        "softcap": 0.0,
        "qk_matmul_output_mode": 0,
        "is_causal": 0,
        "left_window_size": -1,
        "right_window_size": -1,
    },
    roles=(*[Role.DATA] * 6, Role.INDEX),
    recipe="softmax",
    check=_check,
)
