"""MatMul, Gemm and Einsum."""

import numpy as np

from fakelowp.graph.layouts.axes import require_broadcast
from fakelowp.graph.layouts.einsum import einsum
from fakelowp.graph.layouts.products import gemm_shape, matmul_shapes
from fakelowp.profiles import Arithmetic
from fakelowp.reference.registry import operator
from fakelowp.reference.rounding import Array, stream_of
from fakelowp.reference.sums import dot, total
from fakelowp.reference.unit import Unit


@np.errstate(all="ignore")
def matmul(a: Array, b: Array, c: Array | None, arithmetic: Arithmetic) -> Array:
    """MatMul's accumulators, starting from c, as float32. Shapes follow numpy.matmul."""
    unit = Unit(arithmetic, stream_of(arithmetic.seed))
    return _accumulators(unit, unit.input(a), unit.input(b), c).astype(np.float32)


def _accumulators(unit: Unit, a: Array, b: Array, c: Array | None = None) -> Array:
    shapes = matmul_shapes(a.shape, b.shape)
    if c is not None:
        require_broadcast("c", np.shape(c), shapes.result)
        c = np.broadcast_to(c, shapes.result).reshape(shapes.product)
    return dot(unit, a.reshape(shapes.left), b.reshape(shapes.right), c).reshape(shapes.result)


def affine(
    unit: Unit, a: Array, b: Array, bias: Array | None, alpha: float = 1.0, skipped: Array | None = None
) -> Array:
    """R(alpha · a·b + bias), with the bias joining when the profile says."""
    arithmetic = unit.arithmetic
    if bias is not None:
        bias = bias + 0.0
        if arithmetic.bias == "first" and alpha == 1:
            return unit.result(dot(unit, a, b, bias, skipped))
    sums = dot(unit, a, b, None, skipped)
    if alpha != 1:
        sums = unit.mul(alpha, unit.step(sums))
    if bias is None:
        return unit.result(sums)
    if arithmetic.bias == "after_rounding":
        return unit.result(unit.add(unit.result(sums), bias))
    narrow = arithmetic.for_sums.format.is_narrow
    return unit.result(unit.add(sums, bias, arithmetic.for_steps if narrow else arithmetic.for_wide_steps))


@operator("MatMul")
def mat_mul(unit: Unit, a: Array, b: Array) -> Array:
    return unit.result(_accumulators(unit, a, b))


@operator("Gemm")
def gemm(
    unit: Unit,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    shape = gemm_shape(a.shape, b.shape, None if c is None else c.shape, transA, transB)
    if c is not None and beta != 1:
        c = unit.mul(beta, c) if beta else None
    left = a[None] if a.ndim == 1 else a.mT if transA else a
    return affine(unit, left, b.T if transB else b, c, alpha).reshape(shape)


@operator("Einsum")
def einstein_sum(unit: Unit, *operands: Array, equation: str) -> Array:
    R = unit.result
    return R(einsum(equation, operands, lambda x: R(total(unit, x)), lambda a, b: R(dot(unit, a, b))))
