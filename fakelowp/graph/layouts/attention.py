"""Attention's heads, cache and masks."""

from dataclasses import dataclass

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.layouts.axes import require_broadcast


@dataclass(frozen=True)
class Heads:
    """Tensors of shape (batch, query heads, sequence, size), and masks that broadcast to the scores."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    present_key: np.ndarray
    present_value: np.ndarray
    bias: np.ndarray | None  # a float mask, to be added to the scores
    allowed: np.ndarray  # the other scores become -inf
    unattended: np.ndarray  # the rows with no key left, whose probabilities are +0
    packed: bool

    def merged(self, y: np.ndarray) -> np.ndarray:
        """The result, laid out as the query was."""
        batch, heads, length, size = y.shape
        return y.transpose(0, 2, 1, 3).reshape(batch, length, heads * size) if self.packed else y


def arrange_heads(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None = None,
    past_key: np.ndarray | None = None,
    past_value: np.ndarray | None = None,
    lengths: np.ndarray | None = None,
    *,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Heads:
    """Takes Attention's inputs, with the floats already rounded."""
    if {q.ndim, k.ndim, v.ndim} not in ({3}, {4}):
        raise Error("the query, key and value must all have rank 3, or all rank 4")
    packed = q.ndim == 3
    if packed:
        q, k, v = _unpacked(q, q_num_heads), _unpacked(k, kv_num_heads), _unpacked(v, kv_num_heads)
    batch, heads, queries, size = q.shape
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (batch, size) or heads % (k.shape[1] or 1):
        raise Error(
            f"heads of shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not go together"
        )
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise Error("past_key and past_value go together, and not with nonpad_kv_seqlen")

    position = np.arange(queries)[:, None]
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], axis=2), np.concatenate([past_value, v], axis=2)
        position = position + past_key.shape[2]
    keys = np.arange(k.shape[2])
    allowed = np.ones((queries, keys.size), bool)
    if lengths is not None:
        if lengths.shape != (batch,):
            raise Error(f"nonpad_kv_seqlen must have shape [{batch}], not {list(lengths.shape)}")
        position = position + lengths.reshape(batch, 1, 1, 1) - queries
        allowed = allowed & (keys < lengths.reshape(batch, 1, 1, 1))
    if is_causal or right_window_size >= 0:
        allowed = allowed & (keys <= position + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed = allowed & (keys >= position - left_window_size)

    bias = None
    if mask is not None:
        mask = np.atleast_1d(mask)
        allowed = allowed & (keys < mask.shape[-1])
        mask = np.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, max(keys.size - mask.shape[-1], 0))])
        require_broadcast("the mask", mask.shape, (batch, heads, queries, keys.size))
        if mask.dtype == bool:
            allowed = allowed & mask
        else:
            bias = mask
    attended = allowed if bias is None else allowed & (bias != -np.inf)
    key, value = (np.repeat(each, heads // (k.shape[1] or 1), axis=1) for each in (k, v))
    unattended = np.asarray(~attended.any(axis=-1, keepdims=True))
    return Heads(q, key, value, k, v, bias, allowed, unattended, packed)


def _unpacked(x: np.ndarray, heads: int | None) -> np.ndarray:
    if not heads or heads < 0 or x.shape[2] % heads:
        raise Error(
            f"inputs of rank 3 need q_num_heads and kv_num_heads that divide their size, {x.shape[2]}"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)
