"""MatMul, Gemm and Einsum."""

from collections.abc import Callable

import numpy as np

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.sums import dot, matrix_product, total
from fakelowp.emulator.tensors import Tensor, apply
from fakelowp.operators.products.geometry import einsum


def with_bias(
    s: Steps, sums_from: Callable[[Tensor | None], Tensor], bias: Tensor | None, alpha: float = 1
) -> Tensor:
    """alpha × the sums + bias, rounded. `sums_from` takes the accumulators' start value."""
    arithmetic = s.arithmetic
    bias = bias and apply("unsigned_zero", bias)
    if bias and arithmetic.bias == "first" and alpha == 1:
        return s.result(s.named("sum", sums_from(bias)))
    sums = s.named("sum", sums_from(None))
    if alpha != 1:
        sums = s.named("scaled", s.mul(alpha, s.step(sums)))
    if not bias:
        return s.result(sums)
    if arithmetic.bias == "after_rounding":
        return s.result(s.add(s.result(sums), bias))
    return s.result((s if arithmetic.for_sums.format.is_narrow else s.wide).add(sums, bias))


@lowers("MatMul")
def mat_mul(s: Steps, a: Tensor, b: Tensor) -> Tensor:
    return s.result(s.named("sum", matrix_product(s, a, b)))


@lowers("Gemm")
def gemm(
    s: Steps,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    left = a.moved(np.swapaxes, -1, -2) if transA and a.ndim > 1 else a
    right = b.transpose((1, 0)) if transB else b
    if c and beta != 1:
        c = s.mul(beta, c) if beta else None
    return with_bias(s, lambda start: dot(s, left, right, 0, start), c, alpha)


@lowers("Einsum")
def einstein_sum(s: Steps, *operands: Tensor, equation: str) -> Tensor:
    return s.result(
        einsum(equation, operands, lambda x: s.result(total(s, x, [1])), lambda a, b: mat_mul(s, a, b))
    )
