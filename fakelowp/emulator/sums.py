"""The primitives that reduce: matrix products, folds and sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fakelowp.emulator.steps import Steps
from fakelowp.emulator.tensors import Tensor, apply, placeholder, readable, trace
from fakelowp.kernels.folds import Fold, run_fold
from fakelowp.kernels.packing import Packed, pack
from fakelowp.kernels.products import Summation, dtype_for, run_product
from fakelowp.kernels.programs import Program, name_of
from fakelowp.kernels.schedules import Order
from fakelowp.kernels.tensor_cores import Core, run_tensor_core
from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.profiles.formats import FP32, FP64

Body = Callable[..., Tensor]

_HOLDING = {"float32": Rounding(FP32), "float64": Rounding(FP64)}


def order_of(arithmetic: Arithmetic) -> Order:
    return Order(arithmetic.block, arithmetic.split, arithmetic.lanes, arithmetic.lane_fold, arithmetic.order)


def as_operand(x: Tensor, dtype: str) -> np.ndarray:
    """The values, converted if they are stored in another type."""
    return (x if x.dtype == dtype else apply("round", x, setting=_HOLDING[dtype])).buffer()


def _packed(right: Tensor, batch_rank: int, dtype: str) -> Packed:
    """Rounds while it packs, and does both once if the operand is a constant."""

    def make() -> Packed:
        source = right.operands[0] if right.primitive == "round" else right
        element = placeholder(source.dtype)
        value = element if source is right else apply("round", element, setting=right.setting)
        program, _ = trace(apply("round", value, setting=_HOLDING[dtype]))
        return pack(program, readable(source.buffer()), batch_rank, dtype)

    return right.remembered(("packed", batch_rank, dtype), make)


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
    formats = [operand.format or (FP64 if operand.dtype == np.float64 else FP32) for operand in (left, right)]
    format = formats[0] if formats[0] == formats[1] else FP64 if FP64 in formats else FP32
    sums, dtype = arithmetic.for_sums, dtype_for(format)
    operands = (as_operand(left, dtype), right.ndim - batch_rank - 1, _packed(right, batch_rank, dtype))
    first = None if start is None else s.round(start, sums).buffer()
    if arithmetic.alignment_bits:
        settings = (
            arithmetic.block,
            arithmetic.alignment_bits,
            arithmetic.min_exponent,
            arithmetic.kept_bits,
        )
        result = run_tensor_core(Core(format, sums, *settings), *operands, first, s.seed())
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


def program_of(body: Body, *inputs: Tensor) -> Program:
    program, leaves = trace(body(*inputs), inputs)
    assert len(leaves) == len(inputs), "a fold's body may use its arguments and literals only"
    return program


def fold(
    s: Steps,
    operands: Sequence[Tensor],
    axes: Sequence[int],
    term: Body,
    *,
    start: float = 0,
    joins: tuple[Body, Body] | None = None,
    order: Order | None = None,
    totals: Rounding | None = None,
    running: bool = False,
) -> Tensor:
    """Folds `axes` away, in row-major order: total = term(total, *elements), from `start`.

    `totals` is the rounding that every total has. With `running`, each element becomes the total so far.
    """
    arrays = [readable(operand.buffer()) for operand in operands]
    wide = totals.format == FP64 if totals else arrays[0].dtype == np.float64
    dtype = np.dtype(np.float64 if wide else np.float32)
    known = totals and replace(totals, subnormals="keep")
    total, other = placeholder(dtype, known), placeholder(dtype, known)
    elements = [
        placeholder(array.dtype, operand.rounding) for array, operand in zip(arrays, operands, strict=True)
    ]
    join, join_total = (program_of(body, total, other) for body in joins or (_first, _first))
    kernel = Fold(program_of(term, total, *elements), join, join_total, name_of(dtype), running)
    kept = [axis for axis in range(operands[0].ndim) if axis not in axes]
    arrays = [array.transpose(*kept, *axes) for array in arrays]
    result = run_fold(kernel, arrays, len(kept), start, order or Order(), s.seed())
    return Tensor.of(result.transpose(np.argsort([*kept, *axes])) if running else result, known)


def _first(a: Tensor, b: Tensor) -> Tensor:
    return a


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
