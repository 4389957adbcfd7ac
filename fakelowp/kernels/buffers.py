"""Memory for kernels' results."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_CACHE_LINE = 64
_SMALL = 2**14
# malloc often hands blocks of these sizes back to the system, and faulting them in again takes longer
# than most kernels. So the last few that died are kept.
_RECYCLED = range(2**19, 2**25)
_spares: deque[np.ndarray] = deque(maxlen=4)


def aligned_empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Starts on a cache line, so that no vector straddles two. Small arrays are not worth it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _SMALL:
        return np.empty(shape, dtype)
    space = _recycled(size + _CACHE_LINE) if size in _RECYCLED else np.empty(size + _CACHE_LINE, np.uint8)
    skip = -space.ctypes.data % _CACHE_LINE
    return space[skip : skip + size].view(dtype).reshape(shape)


def _recycled(size: int) -> np.ndarray:
    block = _spare(size)
    lent = np.frombuffer(block.data, np.uint8)  # every view keeps this array alive, not the block alone
    weakref.finalize(lent, _spares.append, block).atexit = False
    return lent


def _spare(size: int) -> np.ndarray:
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_spares)):
            block = _spares.pop()
            if size <= block.size <= size * 1.25:
                return block
            _spares.appendleft(block)
    return np.empty(size, np.uint8)
