"""The largest tensor that a file may declare or an operator may make."""

import math
from collections.abc import Iterable

from fakelowp.errors import Error

MAX_ELEMENTS = 2**31
MAX_RANK = 32


def checked_shape(sizes: Iterable[int], what: str = "the result") -> tuple[int, ...]:
    """The shape as Python integers, unless it is negative or would fill memory."""
    shape = tuple(map(int, sizes))
    if len(shape) > MAX_RANK:
        raise Error(f"{what} has {len(shape)} axes; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise Error(f"{what} has a negative size in its shape {list(shape)}")
    # An empty tensor's other axes count too, since summing over the empty one brings them back.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise Error(f"{what} has the shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements a tensor")
    return shape
