"""Caffe2's SparseLengths operators."""

from functools import partial

import numpy as np

from fakelowp.frontends.caffe2.operators.embeddings import TABLE_SUFFIXES
from fakelowp.strategies.sketch import Drawn, Sketch, cases

_KINDS = ("Sum", "WeightedSum", "Mean")


def _table(s: Sketch, bits: int, rows: int, width: int) -> np.ndarray:
    if not bits:
        return s.values("table", (rows, width), dtype=np.float16 if s.rarely("half table", 4) else None)
    stored = np.dtype("<f4" if bits == 8 else "<f2")
    scales = s.values("scales", (rows, 1), 2.0**-bits, stored)
    offsets = s.values("offsets", (rows, 1), dtype=stored, role="addend")
    packed = s.integers("codes", (rows, width * bits // 8), 256, np.uint8)
    return np.hstack([packed, scales.view(np.uint8), offsets.view(np.uint8)])


def _lengths(s: Sketch, segments: int) -> np.ndarray:
    longest = s.size("longest segment", most=300, beside=segments * (64 if s.room else 16))
    return s.integers("lengths", (segments,), longest + 1, np.int32)


def sparse_lengths(
    s: Sketch, kind: str | None = None, bits: int | None = None, shape: tuple[int, int] | None = None
) -> Drawn:
    """Draws whatever is not given. `shape` is the result's: segments by an even width."""
    bits = s.pick("bits", tuple(TABLE_SUFFIXES)) if bits is None else bits
    kind = kind or s.pick("kind", _KINDS)
    if s.room and not shape:
        shape = s.real_size("segments", (32, 128, 256), 2048), s.real_size("width", (32, 64, 128, 256), 1024)
    segments, width = shape or (s.size("segments", 0, 17), s.size("width", most=130, main=True))
    width += width % 2 * (bits == 4)
    rows = s.real_size("rows", (300, 1000, 4096, 70000), width) if s.room else s.size("rows", most=65)
    table = s.weight("table", _table(s, bits, rows, width))
    lengths = _lengths(s, segments)
    count = int(lengths.sum())
    indices = s.integers("indices", (count,), rows, s.pick("index type", ("int64", "int32")))
    inputs = [table, s.feed("indices", indices), s.feed("lengths", lengths)]
    if kind == "WeightedSum":
        inputs.append(s.feed("weights", s.values("weights", (count,))))
    return s.add("SparseLengthsReduce", inputs, (segments, width), bits=bits, mean=int(kind == "Mean"))


def _lengths_sum(s: Sketch) -> Drawn:
    lengths = _lengths(s, s.size("segments", 0, 17))
    rows = s.data("data", (int(lengths.sum()), s.size("width", most=65)))
    inputs = [rows, s.constant("indices", np.arange(rows.shape[0])), s.feed("lengths", lengths)]
    return s.add("SparseLengthsReduce", inputs, (len(lengths), rows.shape[1]))


cases.update(
    {
        "LengthsSum": _lengths_sum,
        "SparseLengthsReduce": sparse_lengths,
        **{
            f"SparseLengths{kind}{suffix}": partial(sparse_lengths, kind=kind, bits=bits)
            for bits, suffix in TABLE_SUFFIXES.items()
            for kind in _KINDS
        },
    }
)
