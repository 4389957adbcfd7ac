"""Which backends exist. Nothing is imported until one is asked for."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from fakelowp.backends.protocol import Backend
from fakelowp.errors import Error
from fakelowp.files import default_cache_folder, user_path

ENTRY_POINT_GROUP = "fakelowp.backends"
DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Entry:
    description: str
    # Takes the options of the backend string as keyword strings. Text is "module:attribute".
    factory: str | Callable[..., Backend]
    # What to do to make the backend usable here; "" if it is.
    lack: Callable[[], str] = str
    # Whether it runs in a worker: if asked, unless asked not to, or always in one that it starts.
    worker: Literal["optional", "default", "own"] = "default"
    plug_in: bool = False


class Listing(NamedTuple):
    name: str
    description: str
    usable: bool
    remedy: str


def legacy_python() -> Path:
    """The interpreter that has real Caffe2 and MXNet."""
    if given := os.environ.get("FAKELOWP_LEGACY_PYTHON"):
        return user_path(shutil.which(given) or given)
    return default_cache_folder() / "legacy/bin/python"


def _lacks_extra(extra: str, packages: str, *modules: str) -> str:
    try:
        if all(map(find_spec, modules)):
            return ""
    except ImportError:
        pass
    return f'run `pip install {packages}`, or `pip install ".[{extra}]"` in a clone of fakelowp'


def _lacks_legacy_python() -> str:
    if legacy_python().is_file():
        return ""
    return (
        f"there is no interpreter at {legacy_python()}; run `scripts/legacy-env` in a clone of fakelowp, "
        "or set FAKELOWP_LEGACY_PYTHON to a Python 3.9 that has torch 1.10.2 and mxnet 1.9.1"
    )


_BUILT_IN = {
    "reference": Entry(
        "a profile in plain NumPy: the specification",
        "fakelowp.backends.builtin:Reference",
        worker="optional",
    ),
    "emulator": Entry(
        "a profile in compiled kernels", "fakelowp.backends.builtin:Emulator", worker="optional"
    ),
    "exact": Entry("float64, with no narrow rounding", "fakelowp.backends.builtin:Exact", worker="optional"),
    "tvm": Entry(
        "Apache TVM, through Relax and LLVM",
        "fakelowp.backends.compilers.tvm:Tvm",
        partial(_lacks_extra, "tvm", "apache-tvm", "tvm"),
    ),
    "iree": Entry(
        "IREE, on its LLVM CPU target",
        "fakelowp.backends.compilers.iree:Iree",
        partial(
            _lacks_extra, "iree", "iree-base-compiler iree-base-runtime", "iree.compiler", "iree.runtime"
        ),
    ),
    "onnxruntime": Entry(
        "ONNX Runtime, on one execution provider",
        "fakelowp.backends.compilers.onnxruntime:OnnxRuntime",
        partial(_lacks_extra, "onnxruntime", "onnxruntime", "onnxruntime"),
    ),
    "torch": Entry(
        "PyTorch in eager mode with gradients, or with compile=inductor",
        "fakelowp.backends.pytorch:Torch",
        partial(_lacks_extra, "torch", "torch", "torch"),
    ),
    "caffe2": Entry(
        "Caffe2 from PyTorch 1.10.2", "fakelowp.backends.legacy.caffe2:Caffe2", _lacks_legacy_python, "own"
    ),
    "mxnet": Entry(
        "MXNet 1.9.1, with gradients", "fakelowp.backends.legacy.mxnet:MxNet", _lacks_legacy_python, "own"
    ),
    "onnxifi": Entry(
        "the ONNXIFI library that OSS_ONNXIFI_LIB or library= names", "fakelowp.backends.onnxifi:Onnxifi"
    ),
}
_registered: dict[str, Entry] = {}


def register_backend(name: str, factory: Callable[..., Backend], description: str = "") -> None:
    """Makes `name,key=value` mean `factory(key="value")` in this process."""
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
        raise Error(f"{name!r} cannot name a backend: use letters, digits, '_', '-' and '.'")
    if find_entry(name.lower()):
        raise Error(f"there is already a backend named {name!r}")
    _registered[name.lower()] = Entry(description, factory, worker="optional")


def unregister_backend(name: str) -> None:
    del _registered[name.lower()]


def _plug_ins() -> dict[str, Entry]:
    from importlib.metadata import entry_points

    return {
        point.name.lower(): Entry(f"a plug-in, {point.value}", f"{point.module}:{point.attr}", plug_in=True)
        for point in entry_points(group=ENTRY_POINT_GROUP)
    }


def find_entry(name: str) -> Entry | None:
    return _BUILT_IN.get(name) or _registered.get(name) or _plug_ins().get(name)


def all_entries() -> dict[str, Entry]:
    known = _BUILT_IN | _registered
    return known | {name: entry for name, entry in _plug_ins().items() if name not in known}


def list_backends() -> list[Listing]:
    """Every backend, and whether it is usable here, found without importing any."""
    return [
        Listing(name, entry.description, not (remedy := entry.lack()), remedy)
        for name, entry in all_entries().items()
    ]
