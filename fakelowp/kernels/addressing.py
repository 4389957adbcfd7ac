"""Tables of byte offsets, through which kernels read any strided view without copying it."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

_CACHED_ENTRIES = 2**14


def offsets(array: np.ndarray, axes: Sequence[int], multiple: int = 1) -> np.ndarray:
    """The offset of each index of `axes` in row-major order, padded with zeros to a `multiple`."""
    sizes = tuple(array.shape[axis] for axis in axes)
    strides = tuple(array.strides[axis] for axis in axes)
    return (_cached if math.prod(sizes) <= _CACHED_ENTRIES else _table)(sizes, strides, multiple)


def _table(sizes: tuple[int, ...], strides: tuple[int, ...], multiple: int) -> np.ndarray:
    table = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        table = (table[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return np.concatenate([table, np.zeros(-len(table) % multiple, np.int64)])


_cached = lru_cache(maxsize=256)(_table)
