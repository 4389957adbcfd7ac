"""Bit-exact emulation of low-precision accelerators, and a test harness for their compilers.

The names in `__all__` are the public surface; every other module is private. They load on first
use, so that `fakelowp --help` and other people's pytest runs do not pay for NumPy or LLVM.
"""

from importlib import import_module
from typing import Any

from fakelowp.deadlines import outside_deadline

__version__ = "1.1.0"

_HOMES = {
    "Backend": "fakelowp.backends.protocol",
    "Error": "fakelowp.errors",
    "Mismatch": "fakelowp.errors",
    "Unsupported": "fakelowp.errors",
    "assert_close": "fakelowp.checking",
    "check": "fakelowp.checking",
    "compare": "fakelowp.comparison",
    "compile": "fakelowp.checking",
    "emulate": "fakelowp.live.emulation",
    "fix": "fakelowp.scanning",
    "matmul": "fakelowp.arrays",
    "probe": "fakelowp.probing",
    "round": "fakelowp.arrays",
    "run": "fakelowp.checking",
    "scan": "fakelowp.scanning",
}
_MODULES = ("caffe2", "library", "strategies")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fakelowp' has no attribute {name!r}")
    from fakelowp.float_flags import default_flags  # for the constants that modules compute

    if name in _MODULES:
        with default_flags:
            return import_module(f"fakelowp.{name}")
    with default_flags:
        globals()[name] = getattr(outside_deadline(import_module)(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
