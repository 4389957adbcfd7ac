"""Where a kernel's tensors live: NumPy arrays on the CPU, and torch tensors on CUDA."""

import math
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.frontends.feeds import as_array, is_torch_tensor
from fakelowp.graph import TensorType
from fakelowp.graph.shapes import checked_shape

# Fresh memory is filled with this byte, so that a float that a kernel leaves unwritten is a NaN.
_UNWRITTEN = 0xFF
_GUARD_BYTES = 256


class Device(Protocol):
    def receive(self, array: Any) -> Any:
        """A dense copy on this device, so that no kernel can alter the caller's data."""

    def allocate(self, type: TensorType) -> Any: ...

    def is_overrun(self, tensor: Any) -> bool:
        """Whether the bytes after an allocated tensor were written."""

    def locate(self, tensor: Any) -> tuple[int, int, int]:
        """The address, and DLPack's device type and device id."""

    def stream(self) -> int: ...


class Cpu:
    def receive(self, array: Any) -> np.ndarray:
        array = to_numpy(array)
        return np.array(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, order="C")

    def allocate(self, type: TensorType) -> np.ndarray:
        dtype, shape, size = _layout(type)
        return np.ndarray(shape, dtype, np.full(size + _GUARD_BYTES, _UNWRITTEN, np.uint8))

    def is_overrun(self, tensor: Any) -> bool:
        return bool((tensor.base[tensor.nbytes :] != _UNWRITTEN).any())

    def locate(self, tensor: np.ndarray) -> tuple[int, int, int]:
        return tensor.ctypes.data, 1, 0

    def stream(self) -> int:
        return 0


class Cuda:
    """torch's current GPU and stream."""

    where = "cuda"

    def receive(self, array: Any) -> Any:
        import torch

        from fakelowp.backends.pytorch.tensors import to_tensor

        if is_torch_tensor(array):
            return array.detach().to(self.where, copy=True).contiguous()
        return to_tensor(Cpu().receive(array), torch.device(self.where))

    def allocate(self, type: TensorType) -> Any:
        import torch

        dtype, shape, size = _layout(type)
        memory = torch.full((size + _GUARD_BYTES,), _UNWRITTEN, dtype=torch.uint8, device=self.where)
        return memory[:size].view(getattr(torch, dtype.name)).view(shape)

    def is_overrun(self, tensor: Any) -> bool:
        import torch

        memory = torch.empty(0, dtype=torch.uint8, device=self.where).set_(tensor.untyped_storage())
        return bool((memory[tensor.nbytes :] != _UNWRITTEN).any())

    def locate(self, tensor: Any) -> tuple[int, int, int]:
        return tensor.data_ptr(), 2, tensor.device.index or 0

    def stream(self) -> int:
        import torch

        return int(torch.cuda.current_stream().cuda_stream)


def has_cuda() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())


def device_named(name: str) -> Device:
    if name == "cpu":
        return Cpu()
    if not has_cuda():
        raise Unsupported("a CUDA kernel needs a GPU, and a build of torch that can use it")
    return Cuda()


def type_of(tensor: Any) -> TensorType:
    if is_torch_tensor(tensor):
        return TensorType(np.dtype(str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape))
    return TensorType.of(tensor)


def to_numpy(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else as_array(array, "a custom operator's tensor")


def _layout(type: TensorType) -> tuple[np.dtype, tuple[int, ...], int]:
    assert type.dtype is not None
    shape = checked_shape(sizes_of(type))
    return type.dtype, shape, math.prod(shape) * type.dtype.itemsize


def sizes_of(type: TensorType) -> tuple[int, ...]:
    """The shape of a static type."""
    return tuple(int(size or 0) for size in type.shape or ())
