"""MatMul, Gemm, Einsum and Attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fakelowp.emulator.lowering.activations import softmax
from fakelowp.emulator.lowering.registry import lowers
from fakelowp.emulator.steps import Steps
from fakelowp.emulator.sums import dot, matrix_product, total
from fakelowp.emulator.tensors import ZERO, Tensor, apply, literal, readable
from fakelowp.errors import Error
from fakelowp.graph.layouts.attention import arrange_heads
from fakelowp.graph.layouts.einsum import einsum
from fakelowp.graph.layouts.products import gemm_shape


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
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    gemm_shape(a.shape, b.shape, c.shape if c else None, transA, transB)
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


def _where(s: Steps, mask: np.ndarray, if_true: Tensor, otherwise: Tensor) -> Tensor:
    return s.where_less(ZERO, Tensor.of(mask.astype(np.uint8)), if_true, otherwise)


@lowers("Attention")
def attention(
    s: Steps,
    *inputs: Tensor | None,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int | None = None,  # the profile's `steps` decides
    **arrangement: Any,
) -> tuple[Tensor, ...]:
    if qk_matmul_output_mode not in range(4):
        raise Error(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    arrays: list[Any] = [x and (readable(x.array()) if x.format else x.array()) for x in inputs]
    heads = arrange_heads(*arrays, **arrangement)
    query, key, value, present_key, present_value = (
        Tensor.of(each, s.arithmetic.for_input() if s.arithmetic.format.is_narrow else None)
        for each in (heads.query, heads.key, heads.value, heads.present_key, heads.present_value)
    )
    # The scale's root belongs to the graph, like a weight, and is applied to each side.
    root = float(np.sqrt(1 / np.sqrt(query.shape[3]) if scale is None else scale))
    keys = s.result(s.mul(key, root)).computed().transpose((0, 1, 3, 2))
    scores = s.kept("scores", s.step(dot(s, s.result(s.mul(query, root)), keys, 2)))
    capped = s.mul(softcap, s.function("tanh", s.div(scores, softcap))) if softcap > 0 else scores
    biased = capped if heads.bias is None else s.add(capped, Tensor.of(heads.bias))
    masked = s.kept("masked", _where(s, heads.allowed, biased, literal(-math.inf)))
    probabilities = s.named("probabilities", _where(s, heads.unattended, ZERO, softmax(s, masked)))
    y = s.result(dot(s, probabilities, value, 2)).moved(heads.merged)
    exposed = (scores, capped, masked, probabilities)[qk_matmul_output_mode]
    return y, present_key, present_value, s.result(exposed)
