"""The types of fakelowp.h in ctypes, and how values cross into them."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, c_char, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.graph import TensorType
from fakelowp.library.devices import Cpu, Device, type_of

VERSION = 1
MAX_RANK = 32
ANY = -1
OK, FAILED, DECLINED = range(3)

# DLPack's type codes.
_CODES: dict[np.dtype, int] = {
    **{np.dtype(f"int{bits}"): 0 for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): 1 for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): 2 for bits in (16, 32, 64)},
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(bool): 6,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e4m3fnuz): 11,
    np.dtype(ml_dtypes.float8_e5m2): 12,
    np.dtype(ml_dtypes.float8_e5m2fnuz): 13,
}
DTYPES = {(code, dtype.itemsize * 8): dtype for dtype, code in _CODES.items()}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


_MESSAGE = ("message", c_char * 512)
_Destroy = CFUNCTYPE(None, c_void_p)


class CTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int32, "device_type device_id ndim"),
        *_fields(ctypes.c_uint8, "code bits"),
        ("lanes", ctypes.c_uint16),
        *_fields(POINTER(c_int64), "shape strides"),
        ("byte_offset", ctypes.c_uint64),
    )


class CAttribute(Structure):
    _fields_ = (*_fields(c_char_p, "name text"), ("numbers", POINTER(ctypes.c_double)), ("count", c_int64))


class CCall(Structure):
    _fields_ = (
        ("attributes", POINTER(CAttribute)),
        *_fields(c_int32, "num_inputs num_outputs"),
        *_fields(POINTER(CTensor), "inputs outputs output_gradients input_gradients"),
        *_fields(c_void_p, "state stream"),
        ("random", ctypes.c_uint64),
        _MESSAGE,
    )


_OnCall = CFUNCTYPE(ctypes.c_int, POINTER(CCall))


class CKernel(Structure):
    _fields_ = (*_fields(_OnCall, "forward backward create"), ("destroy", _Destroy))


class COperator(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_int32, "num_inputs num_outputs"),
        *_fields(c_char_p, "dtypes attributes baseline"),
        ("infer", _OnCall),
        *_fields(CKernel, "cpu cuda"),
    )


class CNode(Structure):
    _fields_ = (
        *_fields(c_char_p, "op name"),
        ("attributes", POINTER(CAttribute)),
        *_fields(c_int32, "num_inputs num_outputs"),
        *_fields(POINTER(POINTER(CTensor)), "inputs outputs"),
    )


class CGraph(Structure):
    _fields_ = (
        ("options", POINTER(CAttribute)),
        *_fields(c_int32, "num_nodes num_inputs num_outputs"),
        ("nodes", POINTER(CNode)),
        *_fields(POINTER(POINTER(CTensor)), "inputs outputs"),
        ("state", c_void_p),
        _MESSAGE,
    )


class CBackend(Structure):
    _fields_ = (
        *_fields(c_char_p, "name options"),
        *_fields(CFUNCTYPE(ctypes.c_int, POINTER(CGraph)), "takes review create run"),
        ("destroy", _Destroy),
    )


AddOperator = CFUNCTYPE(None, POINTER(COperator))
AddBackend = CFUNCTYPE(None, POINTER(CBackend))


class CLibrary(Structure):
    _fields_ = (("add_operator", AddOperator), ("add_backend", AddBackend), _MESSAGE)


def text_of(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def invoke(function: Any, argument: CCall | CGraph | CLibrary) -> None:
    """Calls into the library, and raises what it reports."""
    status = function(ctypes.byref(argument))
    if status == DECLINED:
        raise Unsupported(text_of(argument.message) or "it gave no reason")
    if status != OK:
        raise BackendFailure(text_of(argument.message) or f"it returned {status} and no message")


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    """ctypes keeps alive whatever the items point to for as long as the array lives."""
    return (kind * len(items))(*items)


def describe_type(type: TensorType | None) -> CTensor:
    """A tensor without data. Its shape has room for any rank, since `infer` may change that."""
    tensor = CTensor(device_type=1, ndim=-1, lanes=1, shape=(c_int64 * MAX_RANK)())
    if type and type.dtype is not None:
        if type.dtype not in _CODES:
            raise Unsupported(f"DLPack has no type for {type.dtype} with one value to an element")
        tensor.code, tensor.bits = _CODES[type.dtype], type.dtype.itemsize * 8
    if type and type.shape is not None:
        if len(type.shape) > MAX_RANK:
            raise Unsupported(f"a tensor may have {MAX_RANK} axes at most")
        tensor.ndim = len(type.shape)
        for axis, size in enumerate(type.shape):
            tensor.shape[axis] = -1 if size is None or isinstance(size, str) else size
    return tensor


def describe(array: Any, device: Device | None = None) -> CTensor:
    """The caller keeps `array`, which is dense, alive while the tensor is in use."""
    if array is None:
        return describe_type(None)
    tensor = describe_type(type_of(array))
    tensor.data, tensor.device_type, tensor.device_id = (device or Cpu()).locate(array)
    tensor.strides = array_of(c_int64, [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)])
    return tensor


def describe_attributes(values: Mapping[str, Any]) -> Any:
    return array_of(CAttribute, [*(_attribute(name, value) for name, value in values.items()), CAttribute()])


def _attribute(name: str, value: Any) -> CAttribute:
    items = [text_of(each) if isinstance(each, bytes) else each for each in np.ravel(value).tolist()]
    try:
        numbers = [float({"true": 1, "false": 0}.get(str(item).lower(), item)) for item in items]
    except (TypeError, ValueError):
        numbers = []
    text = ",".join(map(str, items)).encode(errors="replace")
    return CAttribute(name.encode(), text, array_of(ctypes.c_double, numbers), len(numbers))
