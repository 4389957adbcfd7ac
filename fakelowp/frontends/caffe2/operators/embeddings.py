"""Sums of rows of a table, and row-wise quantisation."""

from functools import partial

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.draft import Site, Translator

TABLE_SUFFIXES = {0: "", 8: "Fused8BitRowwise", 4: "Fused4BitRowwise"}


def _sparse_lengths(site: Site, bits: int, mean: int) -> None:
    table, *weights, indices, lengths = site.inputs
    site.finish("SparseLengthsReduce", table, indices, lengths, *weights, bits=bits, mean=mean)


def _lengths_sum(site: Site) -> None:
    data, lengths = site.inputs
    if not (shape := site.shape(data)):
        raise Error(f"{data!r} is a scalar, so it has no rows to sum")
    rows = site.constant("rows", np.arange(shape[0]))
    site.finish("SparseLengthsReduce", data, rows, lengths, bits=0, mean=0)


def _convert(op: str, bits: int, site: Site) -> None:
    site.finish(op, *site.inputs, bits=bits)


OPERATORS = {
    **{
        f"SparseLengths{kind}{suffix}": Translator(
            f"{'table' if bits else 'data'} {weights}indices lengths -> Y",
            partial(_sparse_lengths, bits=bits, mean=int(kind == "Mean")),
        )
        for kind, weights in (("Sum", ""), ("WeightedSum", "weights "), ("Mean", ""))
        for bits, suffix in TABLE_SUFFIXES.items()
    },
    "LengthsSum": Translator("data lengths -> Y", _lengths_sum),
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
