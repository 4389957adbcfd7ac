"""Records of the SparseLengths operators, and of those that pack and unpack their tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.profiles.formats import format_of
from fakelowp.records import FMA_KNOBS, Role, Trait, record

Shape = tuple[int | str | None, ...] | None

# A fused row ends in its scale and bias: two float32 for 8 bits, two float16 for 4.
_TRAILING_BYTES = {8: 8, 4: 4}


def _with_last(shape: Shape, change: Callable[[int], int]) -> Shape:
    return shape and (*shape[:-1], change(shape[-1]) if isinstance(shape[-1], int) else None)


def _check_bits(bits: int) -> None:
    if bits not in _TRAILING_BYTES:
        raise Error(f"a fused table has 4 or 8 bits a value, not {bits}")


def _check_table(table: Any, *_: Any, bits: int, mean: int | None = None) -> None:
    if not bits and mean is not None:
        if not format_of(table.dtype):
            raise Error(f"the table must hold floats, not {table.dtype}")
        return
    _check_bits(bits)
    is_matrix = table.ndim == 2 or (mean is None and table.ndim)
    if table.dtype != np.uint8 or not is_matrix or table.shape[-1] < _TRAILING_BYTES[bits]:
        raise Error(
            f"a fused {bits}-bit table is a uint8 matrix with at least {_TRAILING_BYTES[bits]} columns, "
            f"not {table.dtype} {list(table.shape)}"
        )


def _check_rows(x: Any, bits: int) -> None:
    _check_bits(bits)
    if not x.ndim or not x.shape[-1] or (bits == 4 and x.shape[-1] % 2):
        raise Error(f"rows of shape {list(x.shape)} do not fill whole bytes with {bits}-bit codes")


def unpacked(table: Shape, bits: int) -> Shape:
    return _with_last(table, lambda width: (width - _TRAILING_BYTES[bits]) * 8 // bits) if bits else table


def _bag_shapes(table: Shape, indices: Shape, lengths: Shape, *_: Any, bits: int, mean: int) -> list[Shape]:
    rows = unpacked(table, bits)
    return [rows and (lengths[0] if lengths else None, *rows[1:])]


record(
    "SparseLengthsReduce",
    Trait.COMPUTES | Trait.OWN | Trait.SUMS,
    attributes={"bits": 0, "mean": 0},
    # A Caffe2 table may be stored as fp16 in an fp32 net.
    roles=(Role.TABLE, Role.INDEX, Role.INDEX, Role.DATA),
    results=("float",),
    unrounded=(3,),
    recipe="sparse_lengths",
    more_knobs=FMA_KNOBS,
    check=_check_table,
    shapes=_bag_shapes,
)
record(
    "RowwiseQuantize",
    Trait.PREPARES | Trait.OWN,
    results=("uint8",),
    unrounded=(0,),
    check=_check_rows,
    shapes=lambda x, bits: [_with_last(x, lambda n: -(-n * bits // 8) + _TRAILING_BYTES[bits])],
)
record(
    "RowwiseDequantize",
    Trait.PREPARES | Trait.OWN,
    results=("float",),
    check=_check_table,
    shapes=lambda table, bits: [unpacked(table, bits)],
)
