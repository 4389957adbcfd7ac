"""Rounding and matrix products on arrays, without a graph."""

import numpy as np

from fakelowp.emulator.steps import Steps
from fakelowp.emulator.sums import fold, matrix_product
from fakelowp.emulator.tensors import Tensor, apply, literal
from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.profiles.formats import FP32, MX_BLOCK

_MX_SCALE_EXPONENT = 127


def round_array(x: np.ndarray, rounding: Rounding, seed: int) -> np.ndarray:
    steps = Steps(Arithmetic(seed=seed))
    return apply("round", Tensor.of(x), setting=rounding).buffer(
        steps.seed() if rounding.mode == "stochastic" else None
    )


def round_blocks(x: np.ndarray, element: Rounding, seed: int) -> np.ndarray:
    """OCP microscaling along the last axis. A block with an infinity or a NaN becomes NaN."""
    s = Steps(Arithmetic(seed=seed)).in_float64
    *outer, count = x.shape
    block_count = -(-count // MX_BLOCK)
    padded = np.pad(x, [*((0, 0) for _ in outer), (0, -count % MX_BLOCK)])
    blocks = s.step(Tensor.of(padded.reshape(*outer, block_count, MX_BLOCK)))
    peak = fold(
        s, [blocks], [blocks.ndim - 1], lambda most, each: apply("maximum", most, apply("absolute", each))
    )
    scale = s.mul(apply("binade", peak), 2.0**-element.format.max_exponent)
    scale = s.exact("minimum", s.exact("maximum", scale, 2.0**-_MX_SCALE_EXPONENT), 2.0**_MX_SCALE_EXPONENT)
    scale = s.where_less(peak, literal(np.inf), scale, literal(np.nan)).reshape((*outer, block_count, 1))
    result = s.round(s.mul(s.round(s.div(blocks, scale), element), scale), Rounding(FP32)).array()
    return result.reshape(*outer, block_count * MX_BLOCK)[..., :count]


def multiply_matrices(
    a: np.ndarray, b: np.ndarray, c: np.ndarray | None, arithmetic: Arithmetic
) -> np.ndarray:
    """MatMul's accumulators, starting from `c`, which has the result's shape."""
    s = Steps(arithmetic)
    start = None if c is None else Tensor.of(c)
    return matrix_product(s, s.input(Tensor.of(a)), s.input(Tensor.of(b)), start).array()
