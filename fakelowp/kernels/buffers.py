"""Memory for kernels' results."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from fakelowp.kernels import recording

_CACHE_LINE, _PAGE = 64, 4096
_SMALL = 2**14
# malloc often hands large blocks back to the system, and faulting them in again takes longer than most
# kernels. So the last few that died are kept, and of the huge ones just one, which the system may take.
_LARGE, _HUGE = 2**19, 2**25
_large_spares: deque[np.ndarray] = deque(maxlen=4)
_huge_spares: deque[np.ndarray] = deque(maxlen=1 if hasattr(mmap, "MADV_FREE") else 0)


def aligned_empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Starts on a cache line, so that no vector straddles two. Small arrays are not worth it.

    A large array starts on a page. NumPy's start just past one, and a load that follows a store to the
    same place in another page waits for it.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    recording.count(size)
    if size < _SMALL:
        return np.empty(shape, dtype)
    if size < _LARGE:
        space, alignment = np.empty(size + _CACHE_LINE, np.uint8), _CACHE_LINE
    else:
        space, alignment = _recycled(size + _PAGE), _PAGE
    skip = -space.ctypes.data % alignment
    return space[skip : skip + size].view(dtype).reshape(shape)


def forget_spares() -> None:
    _large_spares.clear()
    _huge_spares.clear()


def _recycled(size: int) -> np.ndarray:
    block = _spare(size, _huge_spares if size >= _HUGE else _large_spares)
    if block is None:
        _huge_spares.clear()  # so that it never adds to a peak
        block = np.empty(size, np.uint8)
    lent = np.frombuffer(block.data, np.uint8)  # every view keeps this array alive, not the block alone
    weakref.finalize(lent, _keep, block).atexit = False
    return lent


def _spare(size: int, spares: deque[np.ndarray]) -> np.ndarray | None:
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(spares)):
            block = spares.pop()
            if size <= block.size <= size * 1.25:
                return block
            spares.appendleft(block)
    return None


def _keep(block: np.ndarray) -> None:
    if block.size < _HUGE:
        _large_spares.append(block)
    elif _huge_spares.maxlen:
        skip = -block.ctypes.data % mmap.PAGESIZE
        whole_pages = ctypes.c_size_t((block.size - skip) // mmap.PAGESIZE * mmap.PAGESIZE)
        if not ctypes.CDLL(None).madvise(
            ctypes.c_void_p(block.ctypes.data + skip), whole_pages, mmap.MADV_FREE
        ):
            _huge_spares.append(block)
