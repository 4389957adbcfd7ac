"""A model's inputs, however they were given, as arrays by name."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.frontends.tensor_files import UNNAMED, plain_array, read_tensors
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.graph.shapes import checked_shape
from fakelowp.profiles.formats import format_of


def is_torch_tensor(value: object) -> bool:
    """It cannot be one if nobody has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_quantised(value: object) -> bool:
    """Whether it is Caffe2's Int8Tensor, ours or the real one."""
    return hasattr(value, "zero_point")


def as_array(value: Any, what: str) -> np.ndarray:
    if is_torch_tensor(value):
        torch, value = sys.modules["torch"], value.detach().cpu()
        if narrow := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):
            return value.contiguous().view(getattr(torch, f"int{8 * value.itemsize}")).numpy().view(narrow)
    try:
        try:
            return plain_array(np.asarray(value), what)
        except (Error, TypeError):  # as for an array on a GPU
            if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
                raise
            return _from_dlpack(value, what)
    except (ValueError, TypeError, BufferError, RuntimeError, ImportError) as error:
        raise Error(f"{what} is not an array of numbers: {error}") from None


def _from_dlpack(value: Any, what: str) -> np.ndarray:
    try:
        return plain_array(np.from_dlpack(value, device="cpu"), what)
    except (BufferError, RuntimeError, TypeError):  # NumPy lacks bf16, and older producers cannot copy
        import torch

        return as_array(torch.from_dlpack(value), what)


def by_name(feeds: Any) -> dict[str, Any]:
    """Takes a mapping, a file, a tuple or list in the order of the inputs, or one tensor."""
    if isinstance(feeds, str | os.PathLike):
        return read_tensors(feeds)
    if isinstance(feeds, Mapping):
        return dict(feeds)
    is_several = (isinstance(feeds, tuple) and not is_quantised(feeds)) or (
        isinstance(feeds, list) and all(getattr(each, "ndim", 0) or is_quantised(each) for each in feeds)
    )
    return {UNNAMED.format(position): each for position, each in enumerate(feeds if is_several else [feeds])}


def checked_feeds(graph: Graph, given: Mapping[str, Any]) -> Tensors:
    """Exactly the graph's inputs, in its order and its dtypes.

    A float array that the declared type cannot hold stays as it is, to be rounded once by what runs it.
    """
    positions = {UNNAMED.format(position): name for position, name in enumerate(graph.inputs)}
    feeds = {}
    for key, value in given.items():
        name = key if key in graph.inputs else positions.get(key)
        if name is None and key == UNNAMED.format(len(positions)):
            raise Error(f"the model takes {len(positions)} inputs, not {len(given)}")
        if name is None:
            raise unknown("input", key, graph.inputs)
        if name in feeds:
            raise Error(f"the input {name!r} is given twice")
        feeds[name] = _checked(as_array(value, f"the input {name!r}"), graph.inputs[name], name)
    if missing := [
        f"{name!r} ({_describe(type)})" for name, type in graph.inputs.items() if name not in feeds
    ]:
        raise Error(f"missing input{'s' * (len(missing) > 1)} {', '.join(missing)}")
    return {name: feeds[name] for name in graph.inputs}


def _describe(type: TensorType) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in type.shape or ())
    return f"{type.dtype or 'any type'} of {'any shape' if type.shape is None else f'shape [{sizes}]'}"


def _checked(array: np.ndarray, declared: TensorType, name: str) -> np.ndarray:
    shape = array.shape if declared.shape is None else declared.shape
    if len(shape) != array.ndim or any(
        isinstance(size, int) and size != given for size, given in zip(shape, array.shape, strict=True)
    ):
        raise Error(
            f"the input {name!r} has the shape {list(array.shape)}; the model takes {_describe(declared)}"
        )
    if declared.dtype is None or array.dtype == declared.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(declared.dtype)
        wide = array.astype(np.float64)
        if np.array_equal(converted.astype(np.float64), wide, equal_nan=True):
            return converted
    if not format_of(declared.dtype):
        raise Error(
            f"the input {name!r} has {array.dtype} values that are not {declared.dtype}, as the model needs"
        )
    return array if format_of(array.dtype) else wide


def check_sizes(graph: Graph, feeds: Tensors) -> None:
    """Refuses, before any work, a graph that would make a tensor past the limit from these feeds."""
    types = graph.bound_to(feeds).types
    for name, node in graph.producers.items():
        sizes = types[name].shape or ()
        checked_shape((size if isinstance(size, int) else 1 for size in sizes), f"the result of {node}")
