"""Rounding and matrix products on arrays, without a graph."""

from collections.abc import Sequence

import numpy as np

from fakelowp.emulator.scaling import Scaled, dequantised
from fakelowp.emulator.steps import Steps
from fakelowp.emulator.sums import matrix_product, scaled_dot
from fakelowp.emulator.tensors import Tensor, apply
from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.profiles.formats import Scaling


def round_array(x: np.ndarray, rounding: Rounding, seed: int) -> np.ndarray:
    steps = Steps(Arithmetic(seed=seed))
    return apply("round", Tensor.of(x), setting=rounding).buffer(
        steps.seed() if rounding.mode == "stochastic" else None
    )


def round_scaled(
    x: np.ndarray, scaling: Scaling, element: Rounding, scale_rounding: str, seed: int
) -> np.ndarray:
    return dequantised(Steps(Arithmetic(seed=seed)), Tensor.of(x), scaling, element, scale_rounding).array()


def multiply_matrices(
    a: np.ndarray, b: np.ndarray, c: np.ndarray | None, arithmetic: Arithmetic
) -> np.ndarray:
    """MatMul's accumulators, starting from `c`, which has the result's shape."""
    s = Steps(arithmetic)
    start = None if c is None else Tensor.of(c)
    operands = zip(map(Tensor.of, (a, b)), (arithmetic.activations, arithmetic.weights), strict=True)
    left, right = (x if own_format else s.input(x) for x, own_format in operands)
    return matrix_product(s, left, right, start).array()


def multiply_codes(a: Sequence[np.ndarray], b: Sequence[np.ndarray], arithmetic: Arithmetic) -> np.ndarray:
    """Each operand is its codes and their scales, with terms along the last axis."""
    left, right = (Scaled(*map(Tensor.of, each)) for each in (a, b))
    return scaled_dot(Steps(arithmetic), left, right).array()
