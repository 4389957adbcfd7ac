"""Records of the SparseLengths operators, and of those that pack and unpack their tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.shapes import checked_shape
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


def _segment_places(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
        raise Error("lengths must be a vector of whole numbers, none negative")
    (total,) = checked_shape([lengths.sum(dtype=np.int64)])
    segments = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return segments, (np.arange(total) - (np.cumsum(lengths) - lengths)[segments]).astype(np.int32)


def _group_indices(indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    (count,) = checked_shape([count or indices.max(initial=-1) + 1])
    if ((indices < 0) | (indices >= count)).any():
        raise Error(f"an index is out of range for {count} rows")
    return np.argsort(indices, kind="stable"), np.bincount(indices, minlength=count).astype(np.int32)


def _last_places(indices: np.ndarray, lengths: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    segments = _segment_places(lengths)[0]
    if len(segments) != len(indices):
        raise Error(f"the lengths add up to {len(segments)}, but there are {len(indices)} indices")
    places, order = np.full(checked_shape((len(lengths), len(wanted))), -1, np.int64), np.argsort(wanted)
    (found,) = np.isin(indices, wanted).nonzero()
    np.maximum.at(
        places, (segments[found], order[np.searchsorted(wanted, indices[found], sorter=order)]), found
    )
    return places


# These work out indices, from which Caffe2's operators on sparse features are made.
_indexing = partial(record, traits=Trait.MOVES | Trait.OWN, roles=(Role.INDEX,))
_indexing("SegmentPlaces", exact=_segment_places, results=("int32",), shapes=lambda lengths: [(None,)] * 2)
_indexing(
    "GroupIndices",
    exact=_group_indices,
    attributes={"count": 0},
    results=("int64", "int32"),
    shapes=lambda indices, count: [indices, (count or None,)],
)
_indexing(
    "LastPlaces",
    exact=_last_places,
    results=("int64",),
    shapes=lambda indices, lengths, wanted: [lengths and wanted and (*lengths, *wanted)],
)
