"""Sums of rows of a table, row-wise quantisation, and lists of sparse features."""

from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.draft import Site, Translator, composed
from fakelowp.graph.shapes import checked_shape

TABLE_SUFFIXES = {0: "", 8: "Fused8BitRowwise", 4: "Fused4BitRowwise"}
_KINDS = (("Sum", ""), ("WeightedSum", "weights "), ("Mean", ""))


def _sparse_lengths(site: Site, bits: int, mean: int) -> None:
    table, *weights, indices, lengths = site.inputs
    site.finish("SparseLengthsReduce", table, indices, lengths, *weights, bits=bits, mean=mean)


def _by_lengths(mean: int, site: Site, data: str, *rest: str) -> str:
    if not (shape := site.shape(data)):
        raise Error(f"{data!r} is a scalar, so it has no rows to sum")
    return site("SparseLengthsReduce", data, np.arange(shape[0]), *rest[::-1], bits=0, mean=mean)


def _with_separate_scales(mean: int, site: Site, codes: str, *rest: str) -> str:
    *weights, indices, lengths, scales = rest
    table = np.hstack([site.weight(codes), site.weight(scales).astype("<f4").view(np.uint8)])
    return site("SparseLengthsReduce", table, indices, lengths, *weights, bits=8, mean=mean)


def _to_codes_and_scales(site: Site, x: str) -> list[str]:
    site.pinned, rows = "fp32", site("Flatten", x)
    low, high = (site.reduced(op, rows, [1], keepdims=1) for op in ("ReduceMin", "ReduceMax"))
    span = site("Sub", high, low)
    scale = site("Where", site("Less", span, 1e-10), np.float32(1), site("Div", span, 255.0))
    levels = site("Floor", site("Add", site("Mul", site("Sub", rows, low), site("Reciprocal", scale)), 0.5))
    return [
        site.reshaped("codes", site.cast(levels, np.uint8), site.shape(x)),
        site("Concat", scale, low, axis=1),
    ]


def _from_codes_and_scales(site: Site, codes: str, scales: str) -> str:
    site.pinned = "fp32"
    scale, bias = site.several(2, "Split", scales, axis=1, num_outputs=2)
    rows = site("Add", site("Mul", site.cast(site("Flatten", codes), np.float32), scale), bias)
    return site.reshaped("values", rows, site.shape(codes))


def _segment_places(site: Site, lengths: str) -> list[str]:
    return site.several(2, "SegmentPlaces", lengths)


def _ranges(site: Site, lengths: str) -> str:
    column = site("Unsqueeze", lengths, [1])
    return site("Concat", site("CumSum", column, 0, exclusive=1), column, axis=1)


def _gather_ranges(site: Site, data: str, ranges: str) -> list[str]:
    starts, lengths = (site("Gather", site.cast(ranges, np.int32), at, axis=2) for at in (0, 1))
    segments, places = _segment_places(site, site("Reshape", lengths, [-1]))
    indices = site("Add", site("Gather", site("Reshape", starts, [-1]), segments), places)
    return [site("Gather", data, indices), site.reduced("ReduceSum", lengths, [1])]


def _ranges_to_dense(site: Site, data: str, ranges: str, keys: str = "") -> list[str]:
    """An output for each feature. A range of another length than the feature's gives zeros."""
    lengths, results = site.arguments.integers("lengths"), []
    if (count := len(site.outputs)) != len(lengths) or site.shape(ranges)[1:] != (count, 2):
        raise Error(f"the argument 'lengths' and {ranges!r} must each describe {count} features")
    data, keys = (x and site("Concat", x, np.zeros(1, site.dtype(x)), axis=0) for x in (data, keys))
    ranges = site.cast(ranges, np.int64)
    for at, length in enumerate(lengths):
        start, size = site.several(2, "Split", site("Gather", ranges, at, axis=1), axis=1, num_outputs=2)
        places = site("Add", start, np.arange(*checked_shape([length])))
        places = site("Where", site("Equal", size, length), places, -1)
        if keys:
            sorting = site("Gather", keys, places), site.constant("k", [length])
            places = site("GatherElements", places, site.several(2, "TopK", *sorting, largest=0)[1], axis=1)
        results.append(site("Gather", data, places))
    return results


def _gather_segments(site: Site, items: str, lengths: str, indices: str) -> str:
    segments, places = _segment_places(site, site("Gather", lengths, indices))
    starts = site("Gather", site("CumSum", lengths, 0, exclusive=1), indices)
    return site("Gather", items, site("Add", site("Gather", starts, segments), places))


def _lengths_to_shape(site: Site) -> None:
    lengths = site.weight(site.inputs[0])
    if len(np.unique(lengths)) != 1:
        raise Error("the lengths must all be the same")
    site.fill(0, np.array([lengths.size, lengths.flat[0]], np.int32))


def _by_position(site: Site, data: str, weights: str, indices: str, lengths: str) -> str:
    each = site("Gather", weights, _segment_places(site, lengths)[1])
    return site("SparseLengthsReduce", data, indices, lengths, each, bits=0, mean=0)


def _by_segment(kind: str, is_sparse: bool, site: Site, data: str, *rest: str) -> str:
    """`rest` has any weights, then any indices, then the segment of each term."""
    count = max(site.arguments.integer("num_segments", 0), 0)
    order, lengths = site.several(2, "GroupIndices", rest[-1], count=count)
    indices = site("Gather", rest[-2], order) if is_sparse else order
    weights = [site("Gather", rest[0], order)] if kind == "WeightedSum" else []
    return site("SparseLengthsReduce", data, indices, lengths, *weights, bits=0, mean=int(kind == "Mean"))


def _dense_to_batch(site: Site, lengths: str, indices: str, dense: str) -> str:
    rows = site.cast(_segment_places(site, lengths)[0], np.int64)
    pairs = (site("Unsqueeze", each, [1]) for each in (rows, site.cast(indices, np.int64)))
    return site("GatherND", dense, site("Concat", *pairs, axis=1))


def _sparse_to_dense(site: Site, indices: str, values: str, like: str = "") -> str:
    count = site.shape(like)[0] if like else site.arguments.integer("output_first_dim", 0)
    order, lengths = site.several(2, "GroupIndices", indices, count=count)
    if (dtype := site.dtype(values)).kind == "f":
        return site("SparseLengthsReduce", values, order, lengths, bits=0, mean=0)
    # Each sum of integers is the difference of two running sums.
    running = site(
        "CumSum",
        site("Concat", np.zeros((1, *site.shape(values)[1:]), dtype), site("Gather", values, order), axis=0),
        0,
    )
    return site("Sub", *(site("Gather", running, site("CumSum", lengths, 0, exclusive=at)) for at in (0, 1)))


def _picked(site: Site, indices: str, values: str, default: str, lengths: str, wanted: Any) -> list[str]:
    """For each segment and wanted index, its last value or else the default, and whether there was one."""
    places = site("LastPlaces", indices, lengths or [site.shape(indices)[0]], wanted)
    places = places if lengths else site("Squeeze", places, [0])
    choices = site("Concat", values, site("Unsqueeze", default, [0]), axis=0)
    return [site("Gather", choices, places), site("GreaterOrEqual", places, 0)]


def _dense_mask(site: Site, indices: str, values: str, default: str, lengths: str = "") -> list[str]:
    return _picked(site, indices, values, default, lengths, site.arguments.integers("mask"))


def _batch_to_dense(site: Site, lengths: str, indices: str, values: str, like: str = "") -> str:
    if (width := site.shape(like)[1] if like else site.arguments.integer("dense_last_dim", 0)) < 1:
        raise Error("it needs dense_last_dim, or a fourth input of the result's shape")
    default = site.constant("default", site.arguments.number("default_value", 0), site.dtype(values))
    return _picked(site, indices, values, default, lengths, np.arange(*checked_shape([width])))[0]


def _fill_examples(site: Site, data: str, indicator: str) -> str:
    """The rows of the data go, in order, where the indicator is not zero."""
    marks = site.cast(site.cast(indicator, bool), np.int64)
    rows = site("Concat", np.zeros((1, *site.shape(data)[1:]), site.dtype(data)), data, axis=0)
    return site("Gather", rows, site("Mul", site("CumSum", marks, 0), marks))


def _convert(op: str, bits: int, site: Site) -> None:
    site.finish(op, *site.inputs, bits=bits)


OPERATORS = {
    **{
        f"SparseLengths{kind}{suffix}": Translator(
            f"{'table' if bits else 'data'} {weights}indices lengths -> Y",
            partial(_sparse_lengths, bits=bits, mean=int(kind == "Mean")),
        )
        for kind, weights in _KINDS
        for bits, suffix in TABLE_SUFFIXES.items()
    },
    **{
        name: composed(f"{blobs} -> Y", partial(formula, int(kind == "Mean")))
        for kind, weights in _KINDS
        for name, blobs, formula in (
            (f"Lengths{kind}", f"data {weights}lengths", _by_lengths),
            (
                f"SparseLengths{kind}8BitsRowwise",
                f"table {weights}indices lengths scales",
                _with_separate_scales,
            ),
        )
    },
    **{
        f"{sparse}{order}Segment{kind}": composed(
            f"data {weights}{indices}segments -> Y", partial(_by_segment, kind, bool(sparse))
        )
        for kind, weights in _KINDS
        for sparse, indices in (("", ""), ("Sparse", "indices "))
        for order in ("Sorted", "Unsorted")
    },
    "SparseLengthsPositionalWeightedSum": composed("data by_position indices lengths -> Y", _by_position),
    "GatherFused8BitRowwise": composed(
        "table indices -> Y", lambda site, *inputs: site("RowwiseDequantize", site("Gather", *inputs), bits=8)
    ),
    "FloatToRowwiseQuantized8Bits": composed("X -> table scales", _to_codes_and_scales),
    "Rowwise8BitQuantizedToFloat": composed("table scales -> Y", _from_codes_and_scales),
    "LengthsToSegmentIds": composed("lengths -> Y", _segment_places),
    "LengthsRangeFill": composed("lengths -> Y", lambda site, lengths: _segment_places(site, lengths)[1]),
    "LengthsToRanges": composed("lengths -> Y", _ranges),
    "GatherRanges": composed("X ranges -> Y counts", _gather_ranges),
    "GatherRangesToDense": composed("X ranges keys? -> Y...", _ranges_to_dense),
    "LengthsGather": composed("X lengths indices -> Y", _gather_segments),
    "LengthsToShape": Translator("sizes -> Y", _lengths_to_shape),
    "BatchDenseToSparse": composed("lengths indices X -> Y", _dense_to_batch),
    "SparseToDense": composed("indices values other? -> Y", _sparse_to_dense),
    "SparseToDenseMask": composed("indices values default lengths? -> Y present?", _dense_mask),
    "BatchSparseToDense": composed("lengths indices values other? -> Y", _batch_to_dense),
    "FillExamplesWithIndicator": composed("X indicator -> Y", _fill_examples),
    **{
        f"FloatToFused{bits}BitRowwiseQuantized": Translator(
            "X -> table", partial(_convert, "RowwiseQuantize", bits)
        )
        for bits in (8, 4)
    },
    **{
        f"Fused{bits}BitRowwiseQuantizedToFloat": Translator(
            "table -> Y", partial(_convert, "RowwiseDequantize", bits)
        )
        for bits in (8, 4)
    },
}
