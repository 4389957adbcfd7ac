"""torch's storages, views and writes as a graph, in which each tensor is written once."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fakelowp.errors import Unsupported
from fakelowp.graph import Node, Tensors
from fakelowp.live.nodes import array_of


@dataclass
class _Contents:
    """What a storage holds. `name` has it all in row-major order, if the graph has it at all."""

    name: str = ""
    shape: Sequence[int] = ()
    dtype: torch.dtype | None = None
    varies: bool = False  # or it is a constant
    views: dict[Hashable, str] = field(default_factory=dict)


def _layout(x: Tensor) -> Hashable:
    return x.dtype, x.shape, x.stride(), x.storage_offset()


def _flat(x: Tensor) -> Tensor:
    return x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)


def _places(x: Tensor) -> np.ndarray:
    return (
        torch.arange(len(_flat(x))).as_strided(x.shape, x.stride(), x.storage_offset()).contiguous().numpy()
    )


class Memory:
    """Names have a `#` until the recording is finished, so that they cannot meet the user's."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: Tensors = {}
        self.module = ""  # the path that new nodes get
        self._contents = WeakKeyDictionary[torch.UntypedStorage, _Contents]()
        self._numbers = itertools.count()

    def fresh(self) -> str:
        return f"#{next(self._numbers)}"

    def constant(self, array: np.ndarray) -> str:
        self.constants[name := self.fresh()] = array
        return name

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(np.array(x, np.int64)) for x in inputs]
        self.nodes.append(Node(op, tuple(names), (name := self.fresh(),), attributes, module=self.module))
        return name

    def varies(self, x: Tensor) -> bool:
        return (known := self._contents.get(x.untyped_storage())) is not None and known.varies

    def forget(self, x: Tensor) -> None:
        self._contents.pop(x.untyped_storage(), None)

    def write(self, target: Tensor, name: str, varies: bool = True) -> None:
        """From now on the target has the values of `name`."""
        order = sorted(range(target.ndim), key=lambda axis: -target.stride(axis))
        order = sorted(order) if target.is_contiguous() else order
        stored, flat = target.permute(order), _flat(target)
        if stored.is_contiguous() and stored.numel() == len(flat):
            whole = name if order == sorted(order) else self.add("Transpose", name, perm=tuple(order))
        elif varies:
            values, places = self.add("Reshape", name, [-1]), _places(target).ravel()
            whole, stored = self.add("ScatterElements", self.read(flat), places, values), flat
        else:
            whole = ""
        contents = _Contents(whole, stored.shape, target.dtype, varies, {_layout(target): name})
        self._contents[target.untyped_storage()] = contents

    def read(self, x: Tensor) -> str:
        contents = self._contents.setdefault(x.untyped_storage(), _Contents())
        if _layout(x) not in contents.views:
            is_view = contents.name and x.numel()
            contents.views[_layout(x)] = (
                self._view(contents, x) if is_view else self.constant(array_of(x).copy())
            )
        return contents.views[_layout(x)]

    def _view(self, contents: _Contents, x: Tensor) -> str:
        """Reshape, Slice, Transpose and Expand give nearly any view. Gather gives the others."""
        if x.dtype != contents.dtype:
            raise Unsupported("it views the bits of a tensor as another type")

        def reshaped(name: str, shape: Sequence[int], new: Sequence[int]) -> str:
            return name if list(shape) == list(new) else self.add("Reshape", name, list(new))

        name, shape, size = contents.name, contents.shape, math.prod(contents.shape)
        if x.is_contiguous() and x.numel() == size:
            return reshaped(name, shape, x.shape)
        own = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and x.stride(axis)]
        order = sorted(own, key=lambda axis: -x.stride(axis))
        counts, strides = [x.shape[axis] for axis in order] or [1], [x.stride(axis) for axis in order] or [1]
        # The storage gets an axis for each of the view's, along which that one is a slice.
        units, steps = [size, *strides[:-1], 1], [*[1] * len(strides[:-1]), strides[-1]]
        lengths = [outer // unit for outer, unit in itertools.pairwise(units)]
        starts = [x.storage_offset() % outer // unit for outer, unit in itertools.pairwise(units)]
        ends = [start + (n - 1) * step + 1 for start, n, step in zip(starts, counts, steps, strict=True)]
        if math.prod(lengths) != size or any(end > n for end, n in zip(ends, lengths, strict=True)):
            return self.add("Gather", reshaped(name, shape, [size]), _places(x))
        name = reshaped(name, shape, lengths)
        if counts != lengths:
            name = self.add("Slice", name, starts, ends, [*range(len(counts))], steps)
        if order != own:
            name = self.add("Transpose", name, perm=tuple(map(order.index, own)))
        narrow = [n if axis in own else 1 for axis, n in enumerate(x.shape)]
        name = reshaped(name, [x.shape[axis] for axis in own] or [1], narrow)
        return name if narrow == list(x.shape) else self.add("Expand", name, list(x.shape))
