"""A unary function's measured result for each of the 65,536 inputs of a 16-bit format."""

import base64
import zlib
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.profiles.formats import BF16, FP16, Format

ENTRIES = 2**16
TABLE_FORMATS = (FP16, BF16)
_FOLDER = Path(__file__).parent / "builtin"
_INLINE = "zlib:"


@dataclass(frozen=True)
class Table:
    format: Format
    bits: bytes = field(repr=False)  # little-endian results, indexed by the input's bit pattern
    builtin_name: str = field(default="", compare=False)

    @classmethod
    def of(cls, format: Format, results: np.ndarray) -> "Table":
        """`results[i]` is the function's value at the number whose bit pattern is i."""
        return cls(format, results.astype(format.dtype).view(np.uint16).astype("<u2").tobytes())

    @cached_property
    def values(self) -> np.ndarray:
        """The results as float32."""
        codes = np.frombuffer(self.bits, "<u2").astype(np.uint16)
        return codes.view(np.dtype(self.format.dtype)).astype(np.float32)

    def to_text(self) -> str:
        """A built-in table's name, or the differences between neighbours, which compress well."""
        if self.builtin_name:
            return self.builtin_name
        differences = np.diff(np.frombuffer(self.bits, "<u2"), prepend=np.uint16(0)).astype("<u2")
        return _INLINE + base64.b64encode(zlib.compress(differences.tobytes(), 9)).decode()


def parse_table(format: Format, text: object, where: str) -> Table:
    if format not in TABLE_FORMATS:
        raise Error(f"{where}: tables exist for fp16 and bf16 only, not for {format}")
    if not isinstance(text, str):
        raise Error(f"{where}: a table is a built-in table's name or text that starts with {_INLINE!r}")
    if not text.startswith(_INLINE):
        names = [path.stem for path in _FOLDER.glob("*.npy")] if format == FP16 else []
        if text.lower() not in names:
            raise unknown("table", text[:40], names, where)
        return _builtin(text.lower())
    try:
        packed = base64.b64decode(text.removeprefix(_INLINE))
        inflater = zlib.decompressobj()
        differences = inflater.decompress(packed, 2 * ENTRIES + 1)
    except (ValueError, zlib.error) as error:
        raise Error(f"{where}: the table is damaged ({error})") from None
    if len(differences) != 2 * ENTRIES or not inflater.eof:
        raise Error(f"{where}: the table does not have {ENTRIES:,} entries")
    return Table(format, np.cumsum(np.frombuffer(differences, "<u2"), dtype="<u2").tobytes())


@cache
def _builtin(name: str) -> Table:
    return Table(FP16, np.load(_FOLDER / f"{name}.npy").tobytes(), name)
