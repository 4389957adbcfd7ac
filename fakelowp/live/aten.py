"""What an ATen function's schema says, and what its arguments and results are like."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey

_SEVERAL = (list, tuple)


class Overload(NamedTuple):
    """What the schema of an ATen function says."""

    name: str  # without the marks of a private or an in-place form
    is_view: bool
    parts: DispatchKey | None  # the key of a kernel that only calls other functions
    outs: tuple[str, ...]  # the `out=` arguments
    functional: Any  # for a form that writes, the one that does not; else None
    writes: bool


@cache
def overload_of(func: Any) -> Overload:
    schema, name = func._schema, func._opname
    parts = DispatchKey.CompositeImplicitAutograd
    if func.namespace == "prims" or name.startswith("_foreach_"):
        parts = DispatchKey.CompositeExplicitAutograd
    is_known = torch._C._dispatch_has_kernel(func.name())
    has_parts = is_known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), parts)
    is_view = (
        func.is_view
        or torch.Tag.inplace_view in func.tags
        or name.startswith(("_unsafe_view", "unsafe_split"))
    )
    outs = tuple(each.name for each in schema.arguments if each.is_out)
    written = sum(bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments)
    has_twin = outs or (written == 1 and name.endswith("_") and func.namespace == "aten")
    functional = getattr(torch.ops.aten, name.removesuffix("_"), None) if has_twin else None
    return Overload(
        name.strip("_"), is_view, parts if has_parts else None, outs, functional, schema.is_mutable
    )


def tensors_in(values: Any) -> list[Tensor]:
    """Those among an ATen call's arguments or results."""
    found = []
    for each in values if isinstance(values, _SEVERAL) else [values]:
        if isinstance(each, _SEVERAL):
            found += tensors_in(each)
        elif isinstance(each, Tensor):
            found.append(each)
    return found


def signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, _SEVERAL):
        return tuple(map(signature, value))
    return float if isinstance(value, float) else (type(value), value)


def is_real(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_odd(x: Tensor) -> bool:
    return not x.is_cpu or x.layout is not torch.strided or x.is_complex() or x.is_nested or x.is_quantized
