"""Operators that pick or replace elements by index or by mask."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.limits import checked_shape


def gather(x: np.ndarray, indices: np.ndarray, axis: int = 0) -> np.ndarray:
    axis = normalize_axis_index(axis, x.ndim)
    checked_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return np.take(x, indices, axis)


def _along_axis(x: np.ndarray, indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    if indices.ndim != x.ndim:
        raise Error("the data and the indices must have the same number of axes")
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _by_rows(indices: np.ndarray, batch_dims: int = 0) -> tuple[np.ndarray, ...]:
    """The NumPy index for ONNX's, whose last axis holds the coordinates."""
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batches, *np.moveaxis(indices, -1, 0))


def gather_nd(x: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    checked_shape(indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :])
    return x[_by_rows(indices, batch_dims)]


def _scattered(
    x: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray, reduction: str
) -> np.ndarray:
    if reduction != "none":
        raise Unsupported(f"reduction={reduction!r} is not implemented")
    result = x.astype(np.result_type(x, updates))
    result[index] = updates
    return result


def scatter_elements(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: int = 0, reduction: str = "none"
) -> np.ndarray:
    return _scattered(x, _along_axis(x, indices, axis), updates, reduction)


def scatter_nd(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, reduction: str = "none"
) -> np.ndarray:
    return _scattered(x, _by_rows(indices), updates, reduction)


def where(condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
    checked_shape(np.broadcast_shapes(condition.shape, chosen.shape, other.shape))
    return np.where(condition, chosen, other)


def trilu(x: np.ndarray, k: np.ndarray | None = None, upper: int = 1) -> np.ndarray:
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(int(k.item()), -rows), columns)
    return np.triu(x, diagonal) if upper else np.tril(x, diagonal)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": gather,
    "GatherElements": lambda x, indices, axis=0: x[_along_axis(x, indices, axis)],
    "GatherND": gather_nd,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Compress": lambda x, condition, axis=None: np.compress(condition, x, axis),
    "Where": where,
    "Trilu": trilu,
}
