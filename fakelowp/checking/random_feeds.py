"""Seeded inputs for a model that comes with none."""

from collections.abc import Mapping

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.graph.shapes import checked_shape
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role

_FREE_SIZE = 4  # of a dynamic axis other than the first


def draw_feeds(graph: Graph, seed: int) -> Tensors:
    """Normal floats; integers of 0 and 1, which suit token ids, masks and indices alike."""
    feeds = draw_tensors(graph.inputs, seed)
    for name in feeds.keys() & {name for node in graph.nodes for name in node.inputs_as(Role.VARIANCE)}:
        feeds[name] = np.abs(feeds[name])
    return feeds


def draw_tensors(types: Mapping[str, TensorType], seed: int) -> Tensors:
    rng = np.random.default_rng(seed)
    symbols: dict[str, int] = {}
    tensors = {}
    for name, type in types.items():
        if type.shape is None:
            raise Error(f"the model does not say what shape {name!r} has, so give its values with --inputs")
        sizes = [_size(size, axis, symbols) for axis, size in enumerate(type.shape)]
        shape, dtype = checked_shape(sizes, repr(name)), type.dtype or np.dtype(np.float32)
        values: np.ndarray
        if format_of(dtype):
            values = rng.standard_normal(shape, np.float32)
        else:  # a mask of all zeros would leave nothing to attend to
            values = np.ones(shape) if "mask" in name.lower() else rng.integers(2, size=shape)
        tensors[name] = np.asarray(values).astype(dtype, copy=False)
    return tensors


def _size(size: int | str | None, axis: int, symbols: dict[str, int]) -> int:
    free = _FREE_SIZE if axis else 1
    if isinstance(size, str):
        return symbols.setdefault(size, free)
    return free if size is None else size
