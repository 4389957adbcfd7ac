"""What a Caffe2 blob holds, and how a graph spells it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.schema import TensorProto
from fakelowp.frontends.feeds import as_array, is_quantised
from fakelowp.graph import Tensors


class Int8Tensor(NamedTuple):
    """Codes that stand for (data − zero_point) · scale."""

    data: np.ndarray
    scale: float
    zero_point: int


Blob = np.ndarray | Int8Tensor

DTYPES: dict[int, np.dtype] = {
    TensorProto.FLOAT: np.dtype(np.float32),
    TensorProto.DOUBLE: np.dtype(np.float64),
    **{
        getattr(TensorProto, name): np.dtype(name.lower())
        for name in ("FLOAT16", "BOOL", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64")
    },
}
DATA_TYPES = {dtype: number for number, dtype in DTYPES.items()}


def dtype_of(data_type: int) -> np.dtype:
    if data_type not in DTYPES:
        raise Error(f"the data type {data_type} is not one of Caffe2's numeric types")
    return DTYPES[data_type]


def to_native_blob(given: Any, name: str) -> Blob:
    """What a user feeds: anything array-like, or anything with Int8Tensor's fields."""
    if is_quantised(given):
        return Int8Tensor(
            as_array(given.data, f"the blob {name!r}"), float(given.scale), int(given.zero_point)
        )
    return as_array(given, f"the blob {name!r}")


def parameter_names(name: str) -> tuple[str, str]:
    """The tensors that accompany the codes of an Int8 blob."""
    return f"{name}.scale", f"{name}.zero_point"


def parameter_tensors(name: str, scale: float, zero_point: int) -> Tensors:
    if not -(2**31) <= zero_point < 2**31:
        raise Error(f"the zero point {zero_point} does not fit in 32 bits")
    values = np.array(scale, np.float32), np.array(zero_point, np.int32)
    return dict(zip(parameter_names(name), values, strict=True))


def to_tensors(blobs: Mapping[str, Blob]) -> Tensors:
    tensors: Tensors = {}
    for name, blob in blobs.items():
        if isinstance(blob, Int8Tensor):
            tensors |= {name: blob.data, **parameter_tensors(name, blob.scale, blob.zero_point)}
        else:
            tensors[name] = blob
    return tensors


def to_blob(name: str, tensors: Mapping[str, np.ndarray]) -> Blob:
    scale, zero_point = (tensors.get(each) for each in parameter_names(name))
    if scale is None or zero_point is None or tensors[name].dtype not in (np.uint8, np.int32):
        return tensors[name]
    if scale.size != 1 or zero_point.size != 1 or zero_point.dtype.kind not in "iu":
        raise Error(f"the Int8 blob {name!r} needs one scale and one whole zero point")
    return Int8Tensor(tensors[name], float(scale.item()), zero_point.item())
