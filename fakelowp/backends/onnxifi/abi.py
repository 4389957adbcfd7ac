"""The ONNXIFI C interface as Caffe2 and Glow have it: foxi's fork, whose layouts are not ONNX's."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.blobs import Blob, Int8Tensor

SUCCESS, FALLBACK = 0, 1
SIGNALLED = 0x3395
NAME, VENDOR, VERSION, DEVICE = 1, 2, 3, 5

_TENSOR_TAG, _FENCE_TAG = 0x43DFBF69, 0x23E08AAB

_INVALID = (
    "id,size,pointer,protobuf,model,backend,graph,event,state,name,shape,datatype,memory type,memory location"
)
_STATUSES = {
    FALLBACK: "fallback",
    **{status: f"invalid {what}" for status, what in enumerate(_INVALID.split(","), 0x101)},
    0x201: "unsupported tag",
    0x203: "unsupported operator",
    0x209: "unsupported property",
    0x301: "unidentified name",
    0x406: "internal error",
    0x407: "fatal error",
}

_DATA_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


class Descriptor(ctypes.Structure):
    _fields_ = (
        ("tag", c_int32),
        ("name", c_char_p),
        ("data_type", c_uint64),
        ("memory_type", c_uint64),
        ("dimensions", c_uint32),
        ("shape", POINTER(c_uint64)),
        ("quantization_axis", c_uint32),
        ("quantization_params", c_uint64),
        ("scales", POINTER(c_float)),
        ("biases", POINTER(c_int32)),
        ("is_offline", ctypes.c_uint8),
        ("buffer", c_uint64),
    )


class Fence(ctypes.Structure):
    _fields_ = (("tag", c_int32), ("type", c_uint64), ("event", c_void_p))


_Handle, _Out, _Size, _Status = c_void_p, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_int32)
_Tensors, _Properties = (c_uint32, POINTER(Descriptor)), POINTER(c_uint64)

FUNCTIONS = {
    "onnxGetBackendIDs": (_Out, _Size),
    "onnxReleaseBackendID": (_Handle,),
    "onnxGetBackendInfo": (_Handle, c_int32, c_void_p, _Size),
    "onnxGetBackendCompatibility": (_Handle, c_size_t, c_char_p),
    "onnxInitBackend": (_Handle, _Properties, _Out),
    "onnxReleaseBackend": (_Handle,),
    "onnxInitEvent": (_Handle, _Out),
    "onnxSignalEvent": (_Handle,),
    "onnxGetEventState": (_Handle, _Status),
    "onnxWaitEvent": (_Handle,),
    "onnxReleaseEvent": (_Handle,),
    "onnxInitGraph": (_Handle, _Properties, c_size_t, c_char_p, *_Tensors, _Out, c_uint32, c_void_p),
    "onnxSetGraphIO": (_Handle, *_Tensors, *_Tensors),
    "onnxRunGraph": (_Handle, POINTER(Fence), POINTER(Fence)),
    "onnxReleaseGraph": (_Handle,),
    "onnxGetExtensionFunctionAddress": (_Handle, c_char_p, _Out),
}
EXTENSIONS = {
    "onnxSetIOAndRunGraph": (_Handle, *_Tensors, *_Tensors, POINTER(Fence), c_void_p),
    "onnxWaitEventFor": (_Handle, c_uint32, _Status, _Status, c_char_p, _Size),
    "onnxGetCurrentBatchSize": (POINTER(ctypes.c_int64),),
    "onnxSetOption": (c_char_p, c_char_p),
}


def describe_status(status: int) -> str:
    return f"{_STATUSES.get(status, 'status')} ({status:#x})"


def is_refusal(status: int) -> bool:
    """Whether it is one of the statuses that begin with "unsupported"."""
    return status >> 8 == 2


def event_fence() -> Fence:
    return Fence(_FENCE_TAG, 0, None)


def data_type(dtype: np.dtype | None) -> int:
    if dtype is None or dtype.name not in _DATA_TYPES:
        raise Unsupported(f"ONNXIFI has no {dtype} tensors")
    return _DATA_TYPES[dtype.name]


class Descriptors:
    """Named tensors as ONNXIFI takes them. The library may use their memory for as long as this lives."""

    def __init__(self, blobs: Sequence[tuple[str, Blob]]) -> None:
        self.arrays = [
            np.asarray(blob.data if isinstance(blob, Int8Tensor) else blob, order="C") for _, blob in blobs
        ]
        self.items = (Descriptor * len(blobs))()
        for item, (name, blob), array in zip(self.items, blobs, self.arrays, strict=True):
            item.tag, item.name, item.data_type = _TENSOR_TAG, name.encode(), data_type(array.dtype)
            item.dimensions, item.shape = array.ndim, (c_uint64 * array.ndim)(*array.shape)
            item.buffer = array.ctypes.data
            if isinstance(blob, Int8Tensor):
                item.quantization_axis = item.quantization_params = 1
                item.scales, item.biases = (c_float * 1)(blob.scale), (c_int32 * 1)(blob.zero_point)

    @property
    def arguments(self) -> tuple[int, object]:
        return len(self.items), self.items
