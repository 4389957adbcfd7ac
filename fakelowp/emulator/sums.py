"""The primitives that reduce: matrix products and sums."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from fakelowp.emulator.folds import Body, fold
from fakelowp.emulator.scaling import Scaled, dequantised, quantise
from fakelowp.emulator.steps import Steps
from fakelowp.emulator.tensors import ONE, ZERO, Tensor, apply, on_host, placeholder, readable, trace
from fakelowp.kernels.packing import Packed, pack
from fakelowp.kernels.products import Summation, dtype_for, run_product
from fakelowp.kernels.schedules import Order
from fakelowp.kernels.tensor_cores import run_tensor_core
from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.profiles.formats import BF16, FP32, FP64, Format, Scaling

_HOLDING = {"float32": Rounding(FP32), "float64": Rounding(FP64)}
_EXACT_SUMS = Arithmetic(format=FP32, accumulator=FP64)


def order_of(arithmetic: Arithmetic) -> Order:
    return Order(arithmetic.block, arithmetic.split, arithmetic.lanes, arithmetic.lane_fold, arithmetic.order)


def as_operand(x: Tensor, dtype: str) -> np.ndarray:
    """The values, converted if they are stored in another type."""
    return (x if x.dtype == dtype else apply("round", x, setting=_HOLDING[dtype])).buffer()


def _packed(right: Tensor, batch_rank: int, dtype: str) -> Packed:
    """Rounds while it packs, and does both once if the operand is a constant."""
    stored = "bfloat16" if dtype == "float32" and right.format and BF16.holds(right.format) else dtype

    def make() -> Packed:
        source = right.operands[0] if right.primitive == "round" else right
        element = placeholder(source.dtype)
        value = element if source is right else apply("round", element, setting=right.setting)
        program, _ = trace(apply("round", value, setting=_HOLDING[dtype]))
        return pack(program, readable(source.buffer()), batch_rank, stored)

    if right.memo is None:
        return make()
    return right.remembered(("packed", batch_rank, dtype), lambda: make().filled())


def dot(
    s: Steps,
    left: Tensor,
    right: Tensor,
    batch_rank: int,
    start: Tensor | None = None,
    has_holes: bool = False,
    arithmetic: Arithmetic | None = None,
) -> Tensor:
    """The accumulators of (batch, rows, terms) × (batch, terms, columns), from rounded operands.

    Rows and terms may each be several axes. The right operand's batch axes may be 1 where the left's are not.
    """
    arithmetic = arithmetic or s.arithmetic
    if not (arithmetic.scalings or arithmetic.is_library_call):
        left, right = (_factor(s, x, side, arithmetic) for side, x in enumerate((left, right)))
        return _chains(s, left, right, batch_rank, start, arithmetic, has_holes)
    count = math.prod(right.shape[batch_rank:-1])
    left = left.reshape((*left.shape[: left.ndim - (right.ndim - batch_rank - 1)], count))
    right = right.reshape((*right.shape[:batch_rank], count, right.shape[-1])).moved(np.swapaxes, -1, -2)
    how = (arithmetic.weights, arithmetic.scale_rounding, arithmetic.for_operand(1), arithmetic.for_factor(1))
    a = _operand(s, left, 0)
    b = right.remembered((*how, arithmetic.native), lambda: _operand(s, right, 1, right.memo is not None))
    if arithmetic.is_library_call:
        return scaled_dot(s, a, b, start)
    return _chains(s, a.codes, b.codes.moved(np.swapaxes, -1, -2), batch_rank, start, arithmetic)


def _factor(s: Steps, x: Tensor, side: int, arithmetic: Arithmetic) -> Tensor:
    format = (arithmetic.activations, arithmetic.weights)[side]
    if isinstance(format, Format):
        x = s.round(x, arithmetic.for_operand(side))
    if format or (arithmetic.has_core and arithmetic.input_subnormals):
        x = s.round(x, arithmetic.for_factor(side))
    return x


def _operand(s: Steps, x: Tensor, side: int, lasts: bool = False) -> Scaled:
    """What the unit multiplies, with terms along the last axis. Of a weight, only the codes are kept."""
    arithmetic, format = s.arithmetic, s.arithmetic.operand_formats[side]
    if not isinstance(format, Scaling):
        return Scaled(_factor(s, x, side, arithmetic))
    how = (s, Tensor.of(x.buffer()), format, arithmetic.for_operand(side), arithmetic.scale_rounding)
    result = quantise(*how) if arithmetic.native else Scaled(_factor(s, dequantised(*how), side, arithmetic))
    if not lasts:
        return result
    codes, held = result.codes.buffer(), arithmetic.factor_formats[side]
    codes = codes.astype(BF16.dtype) if BF16.holds(held) else codes
    scales = (each and each.computed() for each in result[1:])
    return Scaled(Tensor.of(codes, Rounding(held), constant=True), *scales)


def scaled_dot(s: Steps, a: Scaled, b: Scaled, start: Tensor | None = None) -> Tensor:
    """As a library multiplies codes and applies their scales. Both have terms along the last axis."""
    arithmetic, wide, count = s.arithmetic, s.wide, a.codes.shape[-1]

    def plus_scaled(total: Tensor, sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
        together = arithmetic.scale_order == "together"
        sums, scale = (sums, wide.mul(first, second)) if together else (wide.mul(sums, first), second)
        return (
            wide.fma(sums, scale, total) if arithmetic.scale_fma else wide.add(total, wide.mul(sums, scale))
        )

    total = wide.step(start) if start else ZERO
    if arithmetic.block_scaling:
        if not (a.tensor_scale and b.tensor_scale):
            return _block_scaled(s, a, b, start)
        return plus_scaled(total, _block_scaled(s, a, b, None), a.tensor_scale, b.tensor_scale)
    if not count:
        return wide.add(total, _library_sum(s, a.codes, b.codes, range(0), 1))

    def scale_at(x: Scaled, side: int, first: int) -> Tensor:
        if not x.scales:
            return ONE
        size = getattr(arithmetic.operand_formats[side], "size", 0) or count
        scales = x.scales.moved(_along_terms, range(first // size, first // size + 1))
        between = (1,) * (a.codes.ndim - b.codes.ndim + 1)
        return scales.reshape((*scales.shape[:-2], *between, scales.shape[-2])) if side else scales

    # A run of terms ends wherever either operand's scale does.
    sizes = [each.size for each in arithmetic.scalings if each.size and arithmetic.native]
    ends = sorted({0, count}.union(*(range(0, count, size) for size in sizes)))
    for first, stop in pairwise(ends):
        sums = _library_sum(s, a.codes, b.codes, range(first, stop), 1 if ends[2:] else arithmetic.split_k)
        total = plus_scaled(total, sums, scale_at(a, 0, first), scale_at(b, 1, first)).computed()
    return total


def _block_scaled(s: Steps, a: Scaled, b: Scaled, start: Tensor | None) -> Tensor:
    """The kernel finds the scales where the terms end. bf16 holds them all, as it does the codes."""

    def joined(x: Scaled) -> Tensor:
        both = on_host(lambda *parts: np.concatenate([*map(readable, parts)], -1, dtype=np.float32), *x[:2])
        return Tensor.of(both, Rounding(BF16))

    rank, arithmetic = b.codes.ndim - 2, s.arithmetic
    right = b.codes.remembered(
        "scaled", lambda: _packed(joined(b).moved(np.swapaxes, -1, -2), rank, "float32").filled()
    )
    first = s.round(start, arithmetic.for_start).buffer() if start else None
    sums = run_tensor_core(arithmetic, joined(a).buffer(), 1, right, first, s.seed(), a.codes.shape[-1])
    return Tensor.of(sums, Rounding(arithmetic.for_sums.format))


def _along_terms(x: np.ndarray, terms: Sequence[int]) -> np.ndarray:
    return x[..., terms.start : terms.stop] if isinstance(terms, range) else x[..., [*terms]]


def _library_sum(s: Steps, a: Tensor, b: Tensor, terms: range, count: int) -> Tensor:
    """Shares the terms among `count` parts, and sums each part in chains, as cuBLASLt does."""
    arithmetic, add = s.arithmetic, s.wide.add
    is_scaled = arithmetic.native and bool(arithmetic.scalings)
    integers = is_scaled and any(each.bits for each in arithmetic.scalings)

    def chain(own: Sequence[int]) -> Tensor:
        left, right = a.moved(_along_terms, own), b.moved(_along_terms, own).moved(np.swapaxes, -1, -2)
        return s.wide.step(_chains(s, left, right, b.ndim - 2, None, _EXACT_SUMS if integers else arithmetic))

    if integers or not terms:
        return chain(terms)
    parts: list[Sequence[int]]
    if count == 1 or arithmetic.split_scheme == "contiguous":
        size = -(-len(terms) // (128 * count)) * 128
        parts = [terms[part * size : (part + 1) * size] for part in range(count)]
    else:
        parts = [
            tuple(k for at in terms[64 * part :: 64 * count] for k in terms[at : at + 64])
            for part in range(count)
        ]
    length = 128 if is_scaled and arithmetic.promotion is None else arithmetic.promotion or len(terms)
    sums = [
        reduce(add, (chain(own[at : at + length]) for at in range(0, len(own), length)), ZERO)
        for own in parts
    ]
    if arithmetic.split_scheme == "pairwise" and count > 1:
        half = -(-count // 2)
        sums = [sums[-1], *(reduce(add, sums[i:-1:half]) for i in range(half))]
    return reduce(add, sums)


def _chains(
    s: Steps,
    left: Tensor,
    right: Tensor,
    batch_rank: int,
    start: Tensor | None,
    arithmetic: Arithmetic,
    has_holes: bool = False,
) -> Tensor:
    """One run of the unit over the terms of each sum."""
    formats = [operand.format or (FP64 if operand.dtype == np.float64 else FP32) for operand in (left, right)]
    format = formats[0] if formats[0] == formats[1] else FP64 if FP64 in formats else FP32
    sums, dtype = arithmetic.for_sums, dtype_for(format)
    operands = (as_operand(left, dtype), right.ndim - batch_rank - 1, _packed(right, batch_rank, dtype))
    first = None if start is None else s.round(start, arithmetic.for_start).buffer()
    if arithmetic.has_core and format != FP64:
        result = run_tensor_core(arithmetic, *operands, first, s.seed())
    else:
        summation = Summation(format, arithmetic.for_products, sums, arithmetic.for_block_totals, has_holes)
        result = run_product(summation, order_of(arithmetic), *operands, first, s.seed())
    return Tensor.of(result, Rounding(sums.format))


def matrix_product(s: Steps, a: Tensor, b: Tensor, start: Tensor | None = None) -> Tensor:
    """The accumulators of numpy.matmul. `start` has the result's shape."""
    batch, rows, columns = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1], b.shape[1:][-1:]
    a, b = a if rows else a.reshape((1, *a.shape)), b if columns else b.reshape((*b.shape, 1))
    start = start and start.reshape((*batch, a.shape[-2], b.shape[-1]))
    rank = len(batch) if b.ndim > 2 else 0  # with one right matrix, the left's batch is more rows
    if rank:
        a = a.computed().moved(np.broadcast_to, (*batch, *a.shape[-2:]))
        b = b.reshape((1,) * (rank + 2 - b.ndim) + b.shape)
    return dot(s, a, b, rank, start).reshape((*batch, *rows, *columns))


def _kept_dimensions(result: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def total(s: Steps, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The profile's sum over `axes`, which stay with size 1, rounded like a step."""
    sums = s.arithmetic.for_sums
    add, add_block = s.at(sums).add, s.at(s.arithmetic.for_block_totals).add
    result = fold(s, [x], axes, add, joins=(add, add_block), order=order_of(s.arithmetic), totals=sums)
    return s.step(_kept_dimensions(result, x, axes))


def average(s: Steps, x: Tensor, axes: Sequence[int], name: str = "sum") -> Tensor:
    count = s.named("count", s.number(math.prod(x.shape[axis] for axis in axes)))
    return s.div(s.named(name, total(s, x, axes)), count)


def chain(
    s: Steps, x: Tensor, axes: Sequence[int], term: Body, start: float, totals: Rounding | None = None
) -> Tensor:
    """A fold in index order over `axes`, which stay with size 1."""
    return _kept_dimensions(fold(s, [x], axes, term, start=start, totals=totals), x, axes)


def largest(s: Steps, x: Tensor, axes: Sequence[int]) -> Tensor:
    return chain(s, x, axes, lambda a, b: apply("maximum", a, b), -np.inf)
