"""SparseLengths sums and means over float, 8-bit and 4-bit tables. In every recipe c starts at +0."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from fakelowp.graph.shapes import check_segments
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP16, FP32
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import product_terms
from fakelowp.reference.unit import Unit, operator

_MOST_COLUMNS_FOR_TWO_ACCUMULATORS = 96


def unpack_rows(rows: Array, bits: int) -> tuple[Array, Array, Array]:
    """A fused row has its codes, the low half of a byte first, then a scale and a bias of 4 × bits bits."""
    codes, tail = rows[:, :-bits], rows[:, -bits:].copy().view(f"<f{bits // 2}").astype(np.float32)
    if bits == 4:
        codes = np.stack([codes % 16, codes // 16], axis=2).reshape(len(rows), 2 * codes.shape[1])
    return codes, tail[:, :1], tail[:, 1:]


def pack_rows(codes: Array, scale: Array, bias: Array, bits: int) -> Array:
    tail = np.hstack([scale, bias]).astype(f"<f{bits // 2}", order="C").view(np.uint8)
    return np.hstack([codes[:, 0::2] + 16 * codes[:, 1::2] if bits == 4 else codes, tail])


@dataclass(frozen=True)
class Bags:
    """The rows and weights that the indices select, as stored. A float table's values are in `q`."""

    unit: Unit
    starts: Array
    lengths: Array
    bits: int
    mean: bool
    half_table: bool
    weights: Array | None
    q: Array
    s: Array
    b: Array

    @property
    def w(self) -> Array:
        return self.unit.wide(np.ones((len(self.q), 1)) if self.weights is None else self.weights)

    @property
    def rounded_w(self) -> Array:
        return self.w if self.weights is None else self.unit.input(self.weights, 3)

    @property
    def e(self) -> Array:
        """A float table's rows, as Caffe2 reads them."""
        return self.unit.wide(self.q) if self.half_table else self.unit.input(self.q)

    @property
    def rounded_s_and_b(self) -> tuple[Array, Array]:
        return (self.s, self.b) if self.bits == 4 else (self.unit.input(self.s), self.unit.input(self.b))

    def fold(self, update: Callable[..., Array], *operands: Array, first: int = 0, every: int = 1) -> Array:
        """c = update(c, *operands) for the indices of each segment in order."""
        c = np.zeros((len(self.lengths), self.q.shape[1]), self.w.dtype)
        for place in range(first, self.lengths.max(initial=0), every):
            active = np.flatnonzero(self.lengths > place)
            updated = update(c[active], *(each[self.starts[active] + place] for each in operands))
            c = c.astype(updated.dtype, copy=False)
            c[active] = updated
        return c

    def finish(self, c: Array, averaged: Callable[[Array, Array], Array]) -> Array:
        """averaged(c, L) for a mean's segments that are not empty."""
        L = self.unit.wide(self.lengths[:, None])
        return np.where(L > 0, averaged(c, L), c) if self.mean else c


def _stepwise(bags: Bags) -> Array:
    unit = bags.unit
    e = unit.add(unit.mul(bags.q, unit.step(bags.s)), unit.step(bags.b)) if bags.bits else unit.input(bags.q)
    add = partial(unit.add, rounding=unit.arithmetic.for_sums)
    c = unit.step(bags.fold(add, product_terms(unit, bags.rounded_w, e)))
    return unit.result(bags.finish(c, lambda c, L: unit.div(c, unit.step(L))))


def _fake_fp16(bags: Bags, narrow: bool) -> Array:
    R, fma32, w = bags.unit.result, bags.unit.fma32, bags.rounded_w
    if bags.bits:
        s, b = (R(each * w) for each in bags.rounded_s_and_b)
        if narrow:
            c = bags.fold(lambda c, term: R(c + term), R(R(s * bags.q) + b))
        else:
            c = bags.fold(lambda c, s, q, b: fma32(s, q, c) + b, s, bags.q, b)
    elif narrow:
        c = bags.fold(lambda c, term: R(c + term), R(w * bags.e))
    else:
        c = bags.fold(lambda c, w, e: fma32(w, e, c), w, bags.e)
    y = bags.finish(c, lambda c, L: R(c) * R(1 / L))
    return y if bags.bits else R(y)


def _inverse_scale(bags: Bags) -> Array:
    s = np.where(np.abs(bags.s) < 1e-8, bags.unit.wide(np.where(bags.s < 0, -1e-8, 1e-8)), bags.s)
    return _fake_fp16(replace(bags, s=s, b=bags.b / s * s), narrow=True)


def _nnpi(bags: Bags) -> Array:
    if bags.mean or not bags.bits:
        return _fake_fp16(bags, narrow=True)
    R, F, w, (s, b) = bags.unit.result, bags.unit.fused, bags.rounded_w, bags.rounded_s_and_b
    fold = partial(bags.fold, lambda c, s, q, b, w: F(s, q, F(b, w, c)), R(s * w), bags.q, b, w)
    columns = bags.q.shape[1]
    if columns <= _MOST_COLUMNS_FOR_TWO_ACCUMULATORS and columns % (16 // bags.bits) == 0:
        return R(fold(first=0, every=2) + fold(first=1, every=2))
    return R(fold() + 0)


def _nnpi_fp32(bags: Bags) -> Array:
    fma32 = bags.unit.fma32
    e = fma32(bags.s, bags.q, bags.b) if bags.bits else bags.unit.wide(bags.q)
    c = bags.fold(lambda c, w, e: fma32(e, w, c), bags.w, e) + 0
    return bags.finish(c, lambda c, L: c * (1 / L))


def _embedding_only(bags: Bags) -> Array:
    unit = bags.unit
    if bags.bits:
        c = bags.fold(lambda c, w, e: unit.fma32(w, e, c), bags.w, unit.input(bags.s * bags.q + bags.b))
    else:
        c = bags.fold(np.add, bags.w * bags.e)
    return bags.finish(c, lambda c, L: c * (1 / L))


def _glow(bags: Bags, wide_scale: bool) -> Array:
    unit = bags.unit
    R = unit.result
    H: Callable[[Array], Array] = unit.unclipped
    if bags.bits == 4 and bags.weights is None and unit.arithmetic.format == FP32:
        H = partial(unit.round, rounding=Rounding(FP16))  # Glow has no fp32 form of this one
    elif bags.bits == 8 and wide_scale:
        H = unit.wide
    s, b = (H(bags.s), H(bags.b)) if bags.bits == 8 else (bags.s, bags.b)
    d = bags.q * s + b if bags.bits else unit.input(bags.q)
    c = bags.fold(lambda c, term: H(c + term), H(d * bags.rounded_w))
    return bags.finish(c if bags.bits == 4 else R(c), lambda c, L: R(c / R(L)))


_RECIPES: dict[str, Callable[[Bags], Array]] = {
    "stepwise": _stepwise,
    "nnpi": _nnpi,
    "nnpi_fp32": _nnpi_fp32,
    "acc32": partial(_fake_fp16, narrow=False),
    "acc16": partial(_fake_fp16, narrow=True),
    "acc16_inverse_scale": _inverse_scale,
    "embedding_only": _embedding_only,
    "glow": partial(_glow, wide_scale=False),
    "glow_wide_scale": partial(_glow, wide_scale=True),
}


@operator("SparseLengthsReduce")
def sparse_lengths_reduce(
    unit: Unit,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Array | None = None,
    *,
    bits: int,
    mean: int,
) -> Array:
    check_segments(table.shape, indices, lengths, None if weights is None else weights.shape)
    starts = np.cumsum(lengths, dtype=np.int64) - lengths.astype(np.int64)
    if bits:
        q, s, b = map(unit.wide, unpack_rows(table[indices], bits))
    else:
        q = table[indices].reshape(len(indices), prod(table.shape[1:]))
        s = b = np.ones((len(indices), 1), np.float32)
    column = None if weights is None else weights[:, None]
    bags = Bags(unit, starts, lengths, bits, bool(mean), table.dtype == np.float16, column, q, s, b)
    y = _RECIPES[unit.arithmetic.sparse_lengths](bags)
    return y if bits else y.reshape(len(lengths), *table.shape[1:])
