"""The segments of the SparseLengths operators, and the rows of fused tables."""

from typing import NamedTuple

import numpy as np

from fakelowp.errors import Error

# A fused row is its codes, then a scale and a bias of this type.
PARAMETER_TYPES: dict[int, np.dtype] = {8: np.dtype("<f4"), 4: np.dtype("<f2")}


class FusedRows(NamedTuple):
    codes: np.ndarray  # uint8, (rows, columns)
    scale: np.ndarray  # float32, (rows, 1)
    bias: np.ndarray


def check_segments(
    table: tuple[int, ...], indices: np.ndarray, lengths: np.ndarray, weights: tuple[int, ...] | None
) -> None:
    """Checks the inputs, given the table's and the weights' shapes."""
    for name, vector in (("indices", indices), ("lengths", lengths)):
        if vector.ndim != 1 or vector.dtype.kind not in "iu":
            raise Error(f"{name} must be a vector of integers, not {vector.dtype} {list(vector.shape)}")
    if not table:
        raise Error("the table must have rows")
    if weights not in (None, indices.shape):
        raise Error(f"the weights have shape {list(weights or ())}, but there are {indices.size} indices")
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= indices.size:
        raise Error(f"the lengths must lie between 0 and the number of indices, {indices.size}")
    if lengths.sum() != indices.size:
        raise Error(f"the lengths add up to {lengths.sum()}, but there are {indices.size} indices")
    if indices.size and not 0 <= indices.min() <= indices.max() < table[0]:
        wrong = indices[(indices < 0) | (indices >= table[0])][0]
        raise Error(f"index {wrong} is out of range for a table of {table[0]} rows")


def fused_columns(shape: tuple[int, ...], dtype: np.dtype, bits: int) -> int:
    """Checks a fused table, and gives the number of values in a row."""
    tail = 2 * parameter_type(bits).itemsize
    if dtype != np.uint8 or len(shape) != 2 or shape[1] < tail:
        raise Error(
            f"a fused {bits}-bit table is a uint8 matrix with at least {tail} columns, "
            f"not {dtype} {list(shape)}"
        )
    return (shape[1] - tail) * 8 // bits


def parameter_type(bits: int) -> np.dtype:
    if bits not in PARAMETER_TYPES:
        raise Error(f"a fused table has 4 or 8 bits a value, not {bits}")
    return PARAMETER_TYPES[bits]


def unpack_rows(rows: np.ndarray, bits: int) -> FusedRows:
    columns = fused_columns(rows.shape, rows.dtype, bits)
    codes, tail = np.split(rows, [columns * bits // 8], axis=1)
    parameters = np.ascontiguousarray(tail).view(parameter_type(bits)).astype(np.float32)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(rows), columns)
    return FusedRows(codes, parameters[:, :1], parameters[:, 1:])


def pack_rows(rows: FusedRows, bits: int) -> np.ndarray:
    codes = rows.codes[:, 0::2] | rows.codes[:, 1::2] << 4 if bits == 4 else rows.codes
    parameters = np.hstack([rows.scale, rows.bias]).astype(parameter_type(bits), order="C")
    return np.hstack([codes, parameters.view(np.uint8)])
