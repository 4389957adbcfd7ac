"""Checks on shapes and axes, and the largest tensor that a file may declare or an operator may make."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fakelowp.errors import Error

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**31
MAX_RANK = 32


def checked_shape(sizes: Iterable[int], what: str = "the result") -> tuple[int, ...]:
    """The shape as Python integers, unless it is negative or would fill memory."""
    shape = tuple(map(int, sizes))
    if len(shape) > MAX_RANK:
        raise Error(f"{what} has {len(shape)} axes; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise Error(f"{what} has a negative size in its shape {list(shape)}")
    # An empty tensor's other axes count too, since summing over the empty one brings them back.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise Error(f"{what} has the shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements a tensor")
    return shape


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int] | np.ndarray, rank: int) -> list[int]:
    resolved = [axis_of(int(axis), rank) for axis in np.ravel(axes)]
    if len(set(resolved)) < len(resolved):
        raise Error(f"the axes {resolved} name one axis twice")
    return resolved


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return checked_shape(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise Error(f"the shapes {listed} do not broadcast") from None


def require_broadcast(name: str, shape: Shape, target: Shape) -> None:
    if broadcast_shape(shape, target) != target:
        raise Error(f"{name} has shape {list(shape)}, which does not broadcast to {list(target)}")


def check_broadcast(first: Any, *others: Any, **attributes: Any) -> None:
    """The `check` of an operator whose inputs broadcast together."""
    if any(other.shape != first.shape for other in others):
        broadcast_shape(first.shape, *(other.shape for other in others))


def product_shape(a: Shape, b: Shape) -> Shape:
    """That of numpy.matmul's result."""
    if not a or not b:
        raise Error("a matrix product does not take scalars")
    if a[-1] != (terms := b[-2:][0]):
        raise Error(f"the shapes {list(a)} and {list(b)} cannot be multiplied: {a[-1]} is not {terms}")
    return checked_shape((*broadcast_shape(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]))


def check_segments(table: Shape, indices: np.ndarray, lengths: np.ndarray, weights: Shape | None) -> None:
    """Checks the inputs of a SparseLengths operator, given the table's and the weights' shapes."""
    for name, vector in (("indices", indices), ("lengths", lengths)):
        if vector.ndim != 1 or vector.dtype.kind not in "iu":
            raise Error(f"{name} must be a vector of integers, not {vector.dtype} {list(vector.shape)}")
    if not table:
        raise Error("the table must have rows")
    if weights not in (None, indices.shape):
        raise Error(f"the weights have shape {list(weights or ())}, but there are {indices.size} indices")
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= indices.size:
        raise Error(f"the lengths must lie between 0 and the number of indices, {indices.size}")
    if lengths.sum() != indices.size:
        raise Error(f"the lengths add up to {lengths.sum()}, but there are {indices.size} indices")
    if indices.size and not 0 <= indices.min() <= indices.max() < table[0]:
        wrong = indices[(indices < 0) | (indices >= table[0])][0]
        raise Error(f"index {wrong} is out of range for a table of {table[0]} rows")
