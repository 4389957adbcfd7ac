"""Opening a shared library that the user has named."""

import ctypes
import struct
from pathlib import Path

from fakelowp.errors import Error

_ELF64 = b"\x7fELF\x02\x01"


def open_shared_object(path: Path) -> ctypes.CDLL:
    try:
        with path.open("rb") as file:
            header = file.read(64)
        if _is_truncated(header, path.stat().st_size):
            raise Error(f"cannot load {path}: the file is truncated")
        return ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        reason = error.strerror or str(error).removeprefix(f"{path.absolute()}: ")
        raise Error(f"cannot load {path}: {reason}") from None


def _is_truncated(header: bytes, size: int) -> bool:
    """The loader would map the missing pages, and the process would die on touching one."""
    if len(header) < 64 or not header.startswith(_ELF64):
        return False
    sections_at, section_size, sections = struct.unpack_from("<Q10xHH", header, 40)
    return bool(sections_at + section_size * sections > size)
