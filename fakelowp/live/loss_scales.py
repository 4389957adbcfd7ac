"""The loss scales with which every narrow gradient would fit its format."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fakelowp.live.aten import Overload, tensors_in
from fakelowp.live.nodes import numpy_dtype
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import format_of

_HEADROOM = 2  # for the sums inside a call


class LossScales:
    """A gradient that has vanished says nothing of the next, so each has a twin in float32."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._low, self._high = profile, 0.0, math.inf
        self._twins = WeakKeyDictionary[torch.UntypedStorage, Tensor]()  # each is as long as its storage

    @property
    def range(self) -> tuple[float, float] | None:
        """Powers of two, as factors of the loss that was given. None if no one scale serves all gradients."""
        if not 0 < self._low <= self._high < math.inf:
            return None
        low, high = math.ceil(math.log2(self._low)), math.floor(math.log2(self._high))
        return (2.0**low, 2.0**high) if low <= high else None

    def _twin(self, x: Tensor) -> Tensor:
        if (storage := x.untyped_storage()) not in self._twins:
            self._twins[storage] = x.as_strided([storage.nbytes() // x.itemsize], [1], 0).to(
                torch.float32, copy=True
            )
        return self._twins[storage].as_strided(x.shape, x.stride(), x.storage_offset())

    def _follows(self, x: Tensor) -> bool:
        return x.layout is torch.strided and x.untyped_storage() in self._twins

    def start(self, gradient: Tensor) -> None:
        self._twin(gradient)

    def stop(self) -> None:
        self._twins.clear()

    def widened(self, overload: Overload, args: Any, kwargs: Any) -> Any:
        """The arguments of a call's twin, if the call works on a gradient."""
        if overload.name.startswith("new_") or not any(
            map(self._follows, tensors_in((*args, *kwargs.values())))
        ):
            return None
        target = args[0] if overload.writes else None

        def widen(x: Any) -> Any:
            if isinstance(x, Tensor) and x.is_floating_point():
                return self._twin(x) if x is target or self._follows(x) else x.float()
            return torch.float32 if isinstance(x, torch.dtype) and x.is_floating_point else x

        return tree_map(widen, (args, kwargs))

    def follow(self, func: Any, overload: Overload, wide: Any, results: Any) -> None:
        pairs = zip(tensors_in(results), tensors_in(func(*wide[0], **wide[1])), strict=False)
        for result, true in pairs:
            if not (result.is_floating_point() and result.layout is torch.strided and result.numel()):
                continue
            self._twin(result).copy_(true)
            format = self._profile.arithmetic(declared=format_of(numpy_dtype(result.dtype))).format
            format = self._profile.format if self._profile.arithmetic().cast == "all" else format
            sizes = true[true.isfinite() & (true != 0)].abs().double()
            if format.is_narrow and len(sizes):
                self._high = min(self._high, format.largest / _HEADROOM / sizes.max().item())
                # The gradient of a bias may be a sum that cancels, and then needs no digits.
                if overload.name != "sum" and result.ndim != 1:
                    self._low = max(self._low, format.smallest_normal / sizes.square().mean().sqrt().item())
