"""An opened ONNXIFI library: its functions, its backend ids and its flags."""

import ctypes
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from ctypes import byref, c_int32, c_size_t, c_void_p
from typing import Any

from fakelowp.backends.onnxifi import abi
from fakelowp.backends.shared_objects import open_shared_object
from fakelowp.backends.workers import Caveat
from fakelowp.errors import BackendFailure, Error
from fakelowp.files import user_path

# gflags' `std::string SetCommandLineOption(const char *, const char *)`, in its two namespaces.
_SET_FLAG = [f"_ZN6{namespace}20SetCommandLineOptionB5cxx11EPKcS1_" for namespace in ("google", "gflags")]


class _CppString(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("inline", ctypes.c_char * 16))


class OnnxifiLibrary:
    def __init__(self, path: str) -> None:
        self.path, self._object = path, _open(path)
        if missing := [name for name in abi.FUNCTIONS if not hasattr(self._object, name)]:
            raise Error(f"{path} is not a complete ONNXIFI library: it lacks {', '.join(missing)}")
        self.functions = {
            name: ctypes.CFUNCTYPE(c_int32, *arguments)((name, self._object))
            for name, arguments in abi.FUNCTIONS.items()
        }

    def call(self, name: str, *arguments: Any, failure: type[Error] = BackendFailure) -> None:
        if status := self.functions[name](*arguments):
            raise failure(f"{name} returned {abi.describe_status(status)}")

    def extension(self, backend_id: int | None, name: str) -> Callable[..., int] | None:
        address = c_void_p()
        status = self.functions["onnxGetExtensionFunctionAddress"](
            backend_id, f"{name}Function".encode(), byref(address)
        )
        if status or not address.value:
            return None
        return ctypes.CFUNCTYPE(c_int32, *abi.EXTENSIONS[name])(address.value)

    def take_id(self, for_netdef: bool) -> int:
        """A fresh id, which the caller releases. The others are released here."""
        count = c_size_t(0)
        status = self.functions["onnxGetBackendIDs"](None, byref(count))
        if status not in (abi.SUCCESS, abi.FALLBACK):
            raise Error(f"onnxGetBackendIDs of {self.path} returned {abi.describe_status(status)}")
        slots = (c_void_p * count.value)()
        if slots:
            self.call("onnxGetBackendIDs", slots, byref(count), failure=Error)
        if not (ids := [each or 0 for each in slots[: count.value]]):
            raise Error(f"{self.path} has no backend")
        # Caffe2 itself sends ONNX to id 0, where Glow expects a NetDef and so takes nothing.
        chosen = next((each for each in ids if self.is_for_netdef(each) == for_netdef), ids[0])
        for each in ids:
            if each != chosen:
                self.functions["onnxReleaseBackendID"](each)
        return chosen

    def is_for_netdef(self, backend_id: int) -> bool:
        return "Caffe2" in self.info(backend_id, abi.DEVICE)

    def info(self, backend_id: int, selector: int) -> str:
        """The text, or "" if there is none. Glow rejects the NULL buffer that would ask for its size."""
        size = c_size_t(1024)
        for _ in range(2):
            buffer = ctypes.create_string_buffer(size.value + 1)
            status = self.functions["onnxGetBackendInfo"](backend_id, selector, buffer, byref(size))
            if status != abi.FALLBACK:
                break
        return "" if status else buffer.value.decode(errors="replace")

    def set_flags(self, flags: Mapping[str, str]) -> None:
        """Glow's flags are gflags, which it expects the program that loads it to have parsed."""
        symbol = next((name for name in _SET_FLAG if hasattr(self._object, name)), None)
        for name, value in flags.items():
            arguments = name.encode(), value.encode()
            if symbol:
                prototype = ctypes.CFUNCTYPE(_CppString, ctypes.c_char_p, ctypes.c_char_p)
                if not prototype((symbol, self._object))(*arguments).size:
                    raise Error(f"{self.path} has no flag {name} that takes the value {value!r}")
            elif not (set_option := self.extension(None, "onnxSetOption")) or set_option(*arguments):
                warnings.warn(
                    f"{self.path} offers no way to set {name}, so its own value stands", Caveat, stacklevel=1
                )


def _open(path: str) -> ctypes.CDLL:
    file = user_path(path)
    if file.name == path and not file.exists():  # a bare name is the dynamic loader's to find
        with suppress(OSError):
            return ctypes.CDLL(path)
    return open_shared_object(file)
