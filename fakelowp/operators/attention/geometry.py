"""The emulator's layout of Attention's heads and masks."""

import numpy as np


def split_heads(x: np.ndarray, heads: int) -> np.ndarray:
    """From (batch, sequence, heads × size) to (batch, heads, sequence, size)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(y: np.ndarray) -> np.ndarray:
    batch, heads, length, size = y.shape
    return y.transpose(0, 2, 1, 3).reshape(batch, length, heads * size)


def share_heads(x: np.ndarray, heads: int) -> np.ndarray:
    return x if x.shape[1] in (0, heads) else np.repeat(x, heads // x.shape[1], axis=1)


def masks(
    mask: np.ndarray | None,
    lengths: np.ndarray | None,
    *,
    queries: int,
    keys: int,
    past: int,
    is_causal: int,
    left_window_size: int,
    right_window_size: int,
) -> list[np.ndarray]:
    """As bytes, the scores that are allowed and the rows with no key left; then a float mask, if any."""
    position, key = np.arange(queries)[:, None] + past, np.arange(keys)
    allowed, biases = np.ones((queries, keys), bool), list[np.ndarray]()
    if lengths is not None:
        position = position + lengths.reshape(-1, 1, 1, 1) - queries
        allowed = allowed & (key < lengths.reshape(-1, 1, 1, 1))
    if is_causal or right_window_size >= 0:
        allowed = allowed & (key <= position + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed = allowed & (key >= position - left_window_size)
    attended = allowed
    if mask is not None:
        mask = np.atleast_1d(mask)
        allowed = allowed & (key < mask.shape[-1])
        mask = np.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])])
        attended = allowed & (mask if mask.dtype == bool else mask != -np.inf)
        allowed, biases = (attended, []) if mask.dtype == bool else (allowed, [mask])
    return [allowed.astype(np.uint8), np.asarray(~attended.any(axis=-1, keepdims=True), np.uint8), *biases]
