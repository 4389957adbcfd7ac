"""Keeps the process's floating-point flags out of our arithmetic, and ours out of a backend's.

The flags are a thread's rounding direction and whether it flushes subnormals, which
`torch.set_flush_denormal` or loading a library built with -ffast-math turns on. `default_flags`
goes around our own work, and `process_flags` around other people's code within it. Both are
context managers and decorators, and nest.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

from fakelowp.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

_Environment = ctypes.c_uint64 * 8  # room for any platform's fenv_t
# Variables, so that Python cannot fold the arithmetic on them, and exact under any flags.
_SUBNORMAL = ctypes.c_double.from_buffer_copy(ctypes.c_uint64(2)).value
_SLIVER = 1 / 2**60


def _are_default() -> bool:
    return _SUBNORMAL + _SUBNORMAL != 0.0 and 1.0 + _SLIVER == 1.0 - _SLIVER


@cache
def _c_library() -> tuple[ctypes.CDLL, Any]:
    """The library that has fenv.h's functions, and its FE_DFL_ENV."""
    if sys.platform == "win32":
        return ctypes.CDLL("ucrtbase"), (ctypes.c_uint32 * 2)(0x3F00003F, 0)
    library = ctypes.CDLL(None)
    return library, library["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes = [False]  # whether each open scope has the default flags
        self.set_aside: Any = None  # the process's flags, while ours replace them

    def switch(self) -> None:
        if not self.scopes[-1]:
            if self.set_aside:
                _c_library()[0].fesetenv(self.set_aside)
                self.set_aside = None
        elif not _are_default():
            library, default = _c_library()
            self.set_aside = _Environment()
            library.fegetenv(self.set_aside)
            library.fesetenv(default)
            if not _are_default():
                self.scopes.pop()
                raise Error("this process flushes subnormals or rounds in one direction, and cannot be reset")


_thread = _Thread()


class _FlagScope:
    def __init__(self, is_default: bool) -> None:
        self._is_default = is_default

    def __enter__(self) -> None:
        _thread.scopes.append(self._is_default)
        _thread.switch()

    def __exit__(self, *exception: object) -> None:
        _thread.scopes.pop()
        _thread.switch()

    def __call__(self, function: Function) -> Function:
        @wraps(function)
        def scoped(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            with self:
                return function(*arguments, **keywords)

        return cast(Function, scoped)


default_flags, process_flags = _FlagScope(True), _FlagScope(False)


def blas_matmul(a: Any, b: Any) -> Any:
    """numpy.matmul, for float64 sums whose order is free. NumPy's own loop stands in for a tainted BLAS."""
    import numpy as np

    return a @ b if _blas_has_default_flags() else np.einsum("...ik,...kj->...ij", a, b)


@cache
@default_flags
def _blas_has_default_flags() -> bool:
    """BLAS's threads keep the flags that they were started with, and nothing can reset them."""
    import numpy as np

    # Large enough to be shared among threads. Each part has sums that show flushing and rounding.
    right = np.zeros((64, 384))
    right[-2:] = np.tile([[0, 1, 1], [_SUBNORMAL, _SLIVER, -_SLIVER]], 128)
    return bool((np.ones((512, 64)) @ right == right.sum(axis=0)).all())


if hasattr(os, "register_at_fork"):  # OpenBLAS starts its threads anew after a fork
    os.register_at_fork(before=_blas_has_default_flags.cache_clear)
