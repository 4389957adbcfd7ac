"""The calls that stay torch's own: they move, make, draw, compare or choose values, and round none."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_NAMES = """
    clone cat stack chunk_cat block_diag repeat flip roll rot90 tril triu diag_embed where masked_fill
    masked_select masked_scatter unsafe_masked_index index unsafe_index index_select index_copy index_fill
    gather take embedding im2col pixel_shuffle pixel_unshuffle channel_shuffle constant_pad_nd max_unpool2d
    max_unpool3d select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward
    slice_backward diagonal_backward glu_jvp resize resize_as set record_stream pin_memory fill zero
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full arange
    linspace logspace eye full zeros ones max min aminmax sort topk kthvalue median nanmedian mode cummax
    cummin cummax_helper cummin_helper unique unique2 unique_dim unique_consecutive nonzero nonzero_static
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d sign sgn trunc fmod copysign fmax fmin heaviside nan_to_num
    nextafter frexp angle histc threshold threshold_backward hardtanh_backward local_scalar_dense equal
    allclose assert_async assert_tensor_metadata amp_update_scale masked_scatter_backward hardshrink_backward
    softshrink_backward
"""
_OWN = frozenset(_NAMES.split()) | {
    name.format(rank)
    for name in (
        "reflection_pad{}d",
        "replication_pad{}d",
        "upsample_nearest{}d",
        "upsample_nearest_exact{}d",
    )
    for rank in (1, 2, 3)
}


def _widens(source: torch.dtype, target: torch.dtype | None) -> bool:
    """Whether the conversion has no float to round."""
    if target in (None, source) or not target.is_floating_point:
        return True
    return source == torch.bool or (source.is_floating_point and source.itemsize < target.itemsize)


_OWN_IF: dict[str, Callable[..., bool]] = {
    "to_copy": lambda x, dtype=None, **_: _widens(x.dtype, dtype),
    "copy": lambda target, source, *_, **__: _widens(getattr(source, "dtype", target.dtype), target.dtype),
    **dict.fromkeys(
        ("index_put", "index_put_impl", "unsafe_index_put", "put"),
        lambda x, indices, values, accumulate=False, *_, **__: not accumulate,
    ),
    "scatter": lambda *_, reduce=None, **__: not reduce,
    **dict.fromkeys(
        ("scatter_reduce", "index_reduce"), lambda x, dim, index, source, how, **_: how in ("amax", "amin")
    ),
}


def draws(func: Any, name: str) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags and not ("attention" in name or "dropout" in name)


@cache
def _is_always_own(func: Any, name: str) -> bool:
    return func.namespace == "aten" and (
        name in _OWN or draws(func, name) or torch.Tag.view_copy in func.tags
    )


def is_own_work(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    """A call whose results are not floats is torch's too, but that needs no list."""
    return _is_always_own(func, name) or (name in _OWN_IF and _OWN_IF[name](*args, **kwargs))
