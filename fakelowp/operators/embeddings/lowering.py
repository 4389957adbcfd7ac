"""SparseLengths sums and means. A recipe says what one row adds to the total, and how a bag ends."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fakelowp.emulator.folds import program_of
from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply, literal, on_host, placeholder, readable
from fakelowp.graph.shapes import check_segments
from fakelowp.kernels.bags import run_bags
from fakelowp.kernels.products import dtype_for
from fakelowp.kernels.recording import add, guarded, repeated
from fakelowp.operators.embeddings.records import unpacked
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP16, FP32

_MAX_COLUMNS_FOR_TWO_ACCUMULATORS = 96
_MIN_SCALE = 1e-8


@dataclass(frozen=True)
class Row:
    """What a bag's program sees, all as stored. A float table has no scale or bias."""

    total: Tensor
    element: Tensor
    weight: Tensor
    scale: Tensor = ONE
    bias: Tensor = ZERO


@dataclass(frozen=True)
class BagKernel:
    s: Steps
    table: Tensor
    indices: Tensor
    lengths: Tensor
    weights: Tensor | None
    bits: int
    mean: bool
    columns: int

    def from_table(self, value: Tensor) -> Tensor:
        return self.s.round(value, self.s.arithmetic.for_input(self.table.memo is not None))

    def weight(self, row: Row) -> Tensor:
        constant = bool(self.weights and self.weights.memo is not None)
        return self.s.round(row.weight, self.s.arithmetic.for_input(constant))

    def caffe2_element(self, row: Row) -> Tensor:
        """Caffe2 takes a float16 table as it is."""
        return row.element if self.table.dtype == np.float16 else self.from_table(row.element)

    def caffe2_scale_and_bias(self, row: Row) -> tuple[Tensor, Tensor]:
        return (
            (row.scale, row.bias)
            if self.bits == 4
            else (self.from_table(row.scale), self.from_table(row.bias))
        )

    def totals(
        self,
        update: Callable[[Row], Tensor],
        accumulators: int = 1,
        kept_as: Rounding | None = None,
        in_float64: bool = False,
    ) -> list[Tensor]:
        """With `in_float64`, `update` takes and gives totals widened to that."""
        table = readable(self.table.reshape((self.table.shape[0], math.prod(self.table.shape[1:]))).buffer())
        weights = readable(self.weights.buffer()) if self.weights else np.ones(self.indices.size, np.float32)
        dtype = dtype_for((kept_as or self.s.arithmetic.for_wide_steps).format)
        running = "float64" if in_float64 else dtype
        inputs = [placeholder(np.dtype(running), kept_as), *map(placeholder, (table.dtype, weights.dtype))]
        inputs += [placeholder(), placeholder()] if self.bits else []
        program = program_of(lambda *values: update(Row(*values)), *inputs)
        layout = (
            table,
            self.bits,
            self.columns,
            self.indices.buffer(),
            self.lengths.buffer(),
            weights,
            accumulators,
        )
        totals = repeated(run_bags, program, *layout, (running, dtype), self.s.seed())
        return [self.s.named("sum", Tensor.of(each)) for each in totals]

    def averaged(self, total: Tensor, formula: Callable[[Tensor], Tensor]) -> Tensor:
        """formula(length) for a mean's bags that are not empty; otherwise the total."""
        if not self.mean:
            return total
        lengths = Tensor.of(on_host(lambda lengths: lengths[:, None].astype(np.float32), self.lengths))
        return self.s.where_less(ZERO, lengths, formula(lengths), total)

    def times_reciprocal(self, total: Tensor) -> Tensor:
        wide = self.s.wide
        return self.averaged(total, lambda length: wide.mul(total, wide.div(ONE, length)))


def _stepwise(bags: BagKernel) -> Tensor:
    s, arithmetic = bags.s, bags.s.arithmetic
    sums = s.at(arithmetic.for_sums)

    def update(row: Row) -> Tensor:
        if bags.bits:
            value = s.add(s.mul(row.element, s.step(row.scale)), s.step(row.bias))
        else:
            value = bags.from_table(row.element)
        if arithmetic.for_products is None:
            return sums.fma(bags.weight(row), value, row.total)
        return sums.add(row.total, s.at(arithmetic.for_products).mul(bags.weight(row), value))

    total = s.step(bags.totals(update, kept_as=arithmetic.for_sums)[0])
    return s.result(bags.averaged(total, lambda length: s.div(total, s.step(length))))


def _fake_fp16(
    bags: BagKernel, narrow: bool, prepare: Callable[[Steps, Row], Row] = lambda s, row: row
) -> Tensor:
    s, r, wide = bags.s, bags.s.narrowed, bags.s.wide

    def float_row(row: Row) -> Tensor:
        weight, element = bags.weight(row), bags.caffe2_element(row)
        return r.add(row.total, r.mul(weight, element)) if narrow else wide.fma(weight, element, row.total)

    def fused_row(row: Row) -> Tensor:
        scale, bias = (
            r.mul(each, bags.weight(row)) for each in bags.caffe2_scale_and_bias(prepare(wide, row))
        )
        if narrow:
            return r.add(row.total, r.add(r.mul(scale, row.element), bias))
        return wide.add(wide.fma(scale, row.element, row.total), bias)

    (total,) = bags.totals(fused_row if bags.bits else float_row)
    y = bags.averaged(total, lambda length: wide.mul(s.result(total), r.div(ONE, length)))
    return y if bags.bits else s.result(y)


def _through_inverse_scale(s: Steps, row: Row) -> Row:
    least = s.where_less(row.scale, ZERO, literal(-_MIN_SCALE), literal(_MIN_SCALE))
    scale = s.where_less(apply("absolute", row.scale), literal(_MIN_SCALE), least, row.scale)
    return replace(row, scale=scale, bias=s.mul(s.div(row.bias, scale), scale))


def _nnpi(bags: BagKernel) -> Tensor:
    if bags.mean or not bags.bits:
        return _fake_fp16(bags, narrow=True)
    s, results = bags.s, bags.s.arithmetic.for_results
    alternates = bags.columns <= _MAX_COLUMNS_FOR_TWO_ACCUMULATORS and bags.columns * bags.bits % 16 == 0
    unbounded = results.overflowing("unbounded")

    def factors(row: Row) -> tuple[Tensor, Tensor, Tensor]:
        weight, (scale, bias) = bags.weight(row), bags.caffe2_scale_and_bias(row)
        return s.narrowed.mul(scale, weight), bias, weight

    def update(row: Row) -> Tensor:
        scale, bias, weight = factors(row)
        fused = partial(apply, "float64_multiply_add", setting=unbounded)
        return fused(scale, row.element, fused(bias, weight, row.total))

    def update_while_finite(row: Row) -> Tensor:
        """Totals that stay in float64 need neither conversions nor care about rounding twice."""
        (scale, bias, weight), wide = factors(row), s.in_float64
        biased = apply("round_finite", wide.add(wide.mul(bias, weight), row.total), setting=FP16)
        return apply("round_mantissa", wide.fma(wide.step(scale), row.element, biased), setting=FP16)

    def summed(update: Callable[[Row], Tensor], in_float64: bool = False) -> Tensor:
        parts = bags.totals(update, 2 if alternates else 1, unbounded, in_float64)
        return s.result(apply("unsigned_zero", reduce(s.wide.add, parts)))

    if (results.format, results.mode, results.subnormals) == (FP16, "nearest_even", "keep"):
        quickly = summed(update_while_finite, in_float64=True)
        if not guarded(on_host(lambda totals: np.isnan([totals.max(initial=0)]), quickly)):
            return quickly
    return summed(update)


def _nnpi_fp32(bags: BagKernel) -> Tensor:
    wide = bags.s.wide

    def update(row: Row) -> Tensor:
        value = wide.fma(row.scale, row.element, row.bias) if bags.bits else wide.step(row.element)
        return wide.fma(value, wide.step(row.weight), row.total)

    return bags.times_reciprocal(apply("unsigned_zero", bags.totals(update)[0]))


def _embedding_only(bags: BagKernel) -> Tensor:
    wide = bags.s.wide

    def update(row: Row) -> Tensor:
        weight = wide.step(row.weight)
        if bags.bits:
            return wide.fma(
                weight, bags.from_table(wide.add(wide.mul(row.scale, row.element), row.bias)), row.total
            )
        return wide.add(row.total, wide.mul(weight, bags.caffe2_element(row)))

    return bags.times_reciprocal(bags.totals(update)[0])


def _glow(bags: BagKernel, wide_scale: bool) -> Tensor:
    s, wide, inner = bags.s, bags.s.wide, bags.s.unclipped
    if bags.bits == 4 and not bags.weights and s.arithmetic.format == FP32:
        inner = s.followed_by(Rounding(FP16))  # Glow has no fp32 form of this operator
    elif bags.bits == 8 and wide_scale:
        inner = wide

    def update(row: Row) -> Tensor:
        scale, bias = (inner.step(each) if bags.bits == 8 else each for each in (row.scale, row.bias))
        value = wide.add(wide.mul(row.element, scale), bias) if bags.bits else bags.from_table(row.element)
        return inner.add(row.total, inner.mul(value, bags.weight(row)))

    (total,) = bags.totals(update)
    total = total if bags.bits == 4 else s.result(total)
    return bags.averaged(total, lambda length: s.narrowed.div(total, s.result(length)))


_RECIPES: dict[str, Callable[[BagKernel], Tensor]] = {
    "stepwise": _stepwise,
    "nnpi": _nnpi,
    "nnpi_fp32": _nnpi_fp32,
    "acc32": partial(_fake_fp16, narrow=False),
    "acc16": partial(_fake_fp16, narrow=True),
    "acc16_inverse_scale": partial(_fake_fp16, narrow=True, prepare=_through_inverse_scale),
    "embedding_only": _embedding_only,
    "glow": partial(_glow, wide_scale=False),
    "glow_wide_scale": partial(_glow, wide_scale=True),
}


@lowers("SparseLengthsReduce")
def sparse_lengths_reduce(
    s: Steps,
    table: Tensor,
    indices: Tensor,
    lengths: Tensor,
    weights: Tensor | None = None,
    *,
    bits: int,
    mean: int,
) -> Tensor:
    check = partial(
        check_segments, table.shape, indices.buffer(), lengths.buffer(), weights.shape if weights else None
    )
    check()
    add(check)  # the kernel trusts the indices
    row: Any = (unpacked(table.shape, bits) or ())[1:]
    bags = BagKernel(s, table, indices, lengths, weights, bits, bool(mean), math.prod(row))
    return _RECIPES[s.arithmetic.sparse_lengths](bags).reshape((lengths.size, *row))
