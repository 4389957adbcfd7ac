"""Shared libraries that were built against fakelowp.h."""

import _ctypes
import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fakelowp.backends.shared_objects import open_shared_object
from fakelowp.errors import Error
from fakelowp.library.native import abi
from fakelowp.library.native.backends import backend_arguments
from fakelowp.library.native.operators import operator_arguments
from fakelowp.library.registration import register_backend, register_operator


def register_shared_object(path: Path) -> None:
    library = open_shared_object(path)
    try:
        for register in _definitions(library):
            register()
    except Error as error:
        # Otherwise the loader would answer with this copy again after the user has rebuilt the file.
        _ctypes.dlclose(library._handle)
        raise Error(f"cannot load {path}: {error}") from None


def _definitions(library: ctypes.CDLL) -> list[Callable[[], object]]:
    _require(library, "fakelowp_version")
    if (version := library.fakelowp_version()) != abi.VERSION:
        raise Error(
            f"it was built for interface version {version}, and this fakelowp has version {abi.VERSION}; "
            "rebuild it with the fakelowp.h in fakelowp.library.INCLUDE"
        )
    _require(library, "fakelowp_register")
    # An exception cannot pass through C, so the definitions are only collected here.
    found: list[Callable[[], object]] = []
    registrar = abi.CLibrary(
        abi.AddOperator(lambda each: found.append(partial(register_operator, **operator_arguments(each[0])))),
        abi.AddBackend(lambda each: found.append(partial(register_backend, **backend_arguments(each[0])))),
    )
    abi.invoke(library.fakelowp_register, registrar)
    return found


def _require(library: ctypes.CDLL, symbol: str) -> None:
    if not hasattr(library, symbol):
        raise Error(f"it lacks the symbol {symbol}, which FLP_LIBRARY in fakelowp.h defines")
