"""Operators that rearrange a tensor, or report its shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.limits import checked_shape


def integers(array: np.ndarray) -> list[int]:
    return [int(each) for each in array.ravel()]


def reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))]
    return x.reshape(sizes)


def flatten(x: np.ndarray, axis: int = 1) -> np.ndarray:
    if not -x.ndim <= axis <= x.ndim:
        raise Error(f"axis {axis} is out of range for {x.ndim} axes")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return np.squeeze(x, None if axes is None else tuple(integers(axes)))


def concat(*parts: np.ndarray, axis: int) -> np.ndarray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    checked_shape(shape)
    return np.concatenate(parts, axis)


def split(
    x: np.ndarray, sizes: np.ndarray | None = None, axis: int = 0, num_outputs: int | None = None
) -> list[np.ndarray]:
    length = x.shape[axis]
    if sizes is not None:
        lengths = integers(sizes)
        if sum(lengths) != length or min(lengths) < 0:
            raise Error(f"parts of {lengths} do not make up an axis of {length}")
        return np.split(x, np.cumsum(lengths[:-1], dtype=np.int64), axis)
    if not num_outputs or not 0 < num_outputs <= max(length, 1024):
        raise Error(f"an axis of {length} cannot be split into {num_outputs} parts")
    return np.split(x, -(-length // num_outputs) * np.arange(1, num_outputs), axis)


def slice_(
    x: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    axes: np.ndarray | None = None,
    steps: np.ndarray | None = None,
) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        range(starts.size) if axes is None else integers(axes),
        integers(starts),
        integers(ends),
        [1] * starts.size if steps is None else integers(steps),
        strict=True,
    ):
        # Going backwards from before the first element, ONNX starts at it and Python takes nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, checked_shape(np.broadcast_shapes(x.shape, checked_shape(shape.ravel()))))


def tile(x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    counts = integers(repeats)
    checked_shape(size * count for size, count in zip(x.shape, counts, strict=True))
    return np.tile(x, counts)


def depth_to_space(x: np.ndarray, blocksize: int, mode: str = "DCR") -> np.ndarray:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


def space_to_depth(x: np.ndarray, blocksize: int, mode: str = "DCR") -> np.ndarray:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)


def dropout(
    x: np.ndarray, ratio: np.ndarray | None = None, training_mode: np.ndarray | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    if training_mode is not None and training_mode.item() and (ratio is None or ratio.item()):
        raise Unsupported("it drops values at random; export the model for inference")
    return x, np.broadcast_to(True, x.shape)


def transpose(x: np.ndarray, perm: Sequence[int] | None = None) -> np.ndarray:
    return x.transpose(None if perm is None else [normalize_axis_index(axis, x.ndim) for axis in perm])


OPERATORS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Reshape": reshape,
    "Flatten": flatten,
    "Transpose": transpose,
    "Squeeze": squeeze,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(integers(axes))),
    "Concat": concat,
    "Split": split,
    "Slice": slice_,
    "Expand": expand,
    "Tile": tile,
    "DepthToSpace": depth_to_space,
    "SpaceToDepth": space_to_depth,
    "Dropout": dropout,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
}
