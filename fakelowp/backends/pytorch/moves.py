"""The operators that move and select data, which models need between those that compute."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from onnx.helper import tensor_dtype_to_np_dtype
from torch import Tensor
from torch.nn import functional

from fakelowp.backends.pytorch.pointwise import Operator
from fakelowp.backends.pytorch.tensors import to_tensor, torch_dtype
from fakelowp.errors import Unsupported


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pads the last axes."""
    amounts = [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def _pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    if mode != "constant":
        raise Unsupported(f"the torch backend has no {mode} padding")
    amounts = torch.zeros(2, x.ndim, dtype=torch.int64)
    amounts[:, slice(None) if axes is None else axes] = pads.reshape(2, -1)
    # torch would crop first, and fail where the crop takes some of the padding.
    before, after = amounts.clamp(min=0).tolist()
    wider = padded(x, before, after, 0 if value is None else value.item())
    return padded(wider, *amounts.clamp(max=0).tolist())


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(shape.tolist())])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return reduce(torch.unsqueeze, sorted((axes.reshape(-1) % (x.ndim + axes.numel())).tolist()), x)


def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = i if axes is None else int(axes[i]), 1 if steps is None else int(steps[i])
        size = x.shape[axis]
        x = x.index_select(axis, torch.tensor(range(size)[max(start, -size) : end : step], dtype=torch.int64))
    return x


def _split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if sizes is not None:
        return x.split(sizes.tolist(), axis)
    step = -(-x.shape[axis] // num_outputs)
    return x.tensor_split([step * i for i in range(1, num_outputs)], axis)


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [torch.arange(x.shape[i]).reshape(-1, *[1] * (indices.ndim - 2 - i)) for i in range(batch_dims)]
    return x[(*batches, *indices.unbind(-1))]


def _cast(x: Tensor, dtype: torch.dtype, saturate: int) -> Tensor:
    if not saturate and dtype == torch.float8_e4m3fn:
        raise Unsupported("torch's conversion to float8_e4m3fn always saturates")
    if saturate and dtype.is_floating_point and dtype.itemsize == 1:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    element = torch.zeros(()) if value is None else to_tensor(value, shape.device).reshape(())
    return element.expand(shape.tolist())


def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


MOVES: dict[str, Operator] = {
    "Identity": lambda x: x,
    "Cast": lambda x, *, to, saturate=1: _cast(x, torch_dtype(tensor_dtype_to_np_dtype(to)), saturate),
    "CastLike": lambda x, like, *, saturate=1: _cast(x, like.dtype, saturate),
    "Reshape": _reshape,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Transpose": lambda x, *, perm=None: x.permute(perm or tuple(reversed(range(x.ndim)))),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Unsqueeze": _unsqueeze,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Gather": lambda x, indices, *, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices.long(),)],
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": _gather_nd,
    "Where": lambda condition, a, b: torch.where(condition, a, b),
    "Trilu": _trilu,
    "ConstantOfShape": _constant_of_shape,
    "Range": lambda start, limit, step: torch.arange(
        start.item(), limit.item(), step.item(), dtype=start.dtype
    ),
}
