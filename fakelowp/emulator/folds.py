"""The primitive that folds axes away with a small program."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fakelowp.emulator.steps import Steps
from fakelowp.emulator.tensors import Tensor, placeholder, readable, trace
from fakelowp.kernels.folds import Fold, run_fold
from fakelowp.kernels.programs import Program, name_of
from fakelowp.kernels.schedules import Order
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import FP64

Body = Callable[..., Tensor]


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
