"""Axes, and the rows that reductions and normalisations work along."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.limits import checked_shape

Shape = tuple[int, ...]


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


@dataclass(frozen=True)
class Reduction:
    """`x.transpose(order).reshape(rows, terms)` has one output's terms in each row."""

    order: Shape
    rows: int
    terms: int
    shape: Shape  # the result's


def reduction(
    shape: Shape,
    axes: Sequence[int] | np.ndarray | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Reduction:
    every = range(len(shape))
    reduced = sorted(axes_of(() if axes is None else axes, len(shape)))
    if not reduced and not noop_with_empty_axes:
        reduced = list(every)
    kept = [axis for axis in every if axis not in reduced]
    result = tuple(shape[axis] if axis in kept else 1 for axis in (every if keepdims else kept))
    return Reduction((*kept, *reduced), prod(result), prod(shape[axis] for axis in reduced), result)


def split_at(shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """The dimensions that number a LayerNorm's rows, and those of one row."""
    axis = axis_of(axis, len(shape))
    return shape[:axis], shape[axis:]


def per_channel(shape: Shape, **parameters: Shape) -> Shape:
    """Checks the parameters' shapes, and gives the one in which they broadcast along axis 1."""
    if not shape:
        raise Error("the input needs a batch axis")
    channels = shape[1] if len(shape) > 1 else 1
    for name, given in parameters.items():
        if given != (channels,):
            raise Error(f"{name} has shape {list(given)}, but the input has {channels} channels")
    return (channels, *(1,) * (len(shape) - 2))


def channel_groups(shape: Shape, groups: int | None = None) -> Shape:
    """Batch, groups and the size of a group. Each channel is a group unless `groups` is given."""
    if len(shape) < 2:
        raise Error(f"the input needs a batch and a channel axis, but has shape {list(shape)}")
    if groups is None:
        return (*shape[:2], prod(shape[2:]))
    if groups < 1 or shape[1] % groups:
        raise Error(f"{shape[1]} channels cannot be cut into {groups} groups")
    return shape[0], groups, prod(shape[1:]) // groups
