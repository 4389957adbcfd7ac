"""Shape hints, and what else tells the types of a net's inputs before they are fed."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.blobs import dtype_of
from fakelowp.graph import TensorType
from fakelowp.graph.shapes import checked_shape

_DTYPES = {"indices": np.int64, "lengths": np.int32, "table": np.uint8, "qX": np.uint8, "qW": np.uint8}


def read_hints(given: Any, batch: int, ignored: Collection[str]) -> dict[str, TensorType]:
    """From {name: dims}, which leaves the dtype open, or from a TensorBoundShapes message."""
    if hasattr(given, "shapes"):
        return {
            each.name: TensorType(dtype_of(each.shape.data_type), _shape(each.name, each.shape.dims))
            for each in given.shapes
        }
    if not isinstance(given, Mapping):
        raise Error(f"input_shapes must be a dict or a TensorBoundShapes, not {type(given).__name__}")
    shapes = {str(name): _shape(name, dims) for name, dims in given.items() if str(name) not in ignored}
    for name, shape in shapes.items():
        if shape and shape[0] % batch:
            raise Error(
                f"the hint for {name!r} is {list(shape)}; max_batch_size, {batch}, must divide its first axis"
            )
    return {name: TensorType(None, shape) for name, shape in shapes.items()}


def _shape(name: object, dims: Any) -> tuple[int, ...]:
    try:
        return checked_shape(dims, f"the hint for {name!r}")
    except (TypeError, ValueError):
        raise Error(f"the hint for {name!r} must be a list of sizes, not {dims!r:.60}") from None


def expected_type(role: str, hint: TensorType | None, bounds: tuple[int, int] | None) -> TensorType:
    """`bounds`, the most batch entries and indices for each, size an unhinted input of an embedding."""
    dtype = hint.dtype if hint and hint.dtype is not None else np.dtype(_DTYPES.get(role, np.float32))
    if hint or not bounds:
        return TensorType(dtype, hint.shape if hint else None)
    batch, sequence = bounds
    sizes = {"lengths": (batch,), "indices": (batch * sequence,), "weights": (batch * sequence,)}
    return TensorType(dtype, sizes.get(role))
