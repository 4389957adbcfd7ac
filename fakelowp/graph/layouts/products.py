"""The shapes of matrix products."""

from typing import NamedTuple

from fakelowp.errors import Error
from fakelowp.graph.layouts.axes import Shape, broadcast_shape, require_broadcast
from fakelowp.graph.limits import checked_shape


class MatMulShapes(NamedTuple):
    left: Shape  # ..., M, K
    right: Shape  # ..., K, N
    product: Shape  # the broadcast batch, M, N
    result: Shape  # `product` without the axes that were added to vectors


def matmul_shapes(a: Shape, b: Shape) -> MatMulShapes:
    """Follows numpy.matmul."""
    if not a or not b:
        raise Error("a matrix product does not take scalars")
    left, right = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
    if left[-1] != right[-2]:
        raise Error(f"the shapes {list(a)} and {list(b)} cannot be multiplied: {left[-1]} is not {right[-2]}")
    batch = broadcast_shape(left[:-2], right[:-2])
    result = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    return MatMulShapes(left, right, checked_shape((*batch, left[-2], right[-1])), result)


def gemm_shape(a: Shape, b: Shape, c: Shape | None, transA: int = 0, transB: int = 0) -> Shape:
    """Checks Gemm's operands and gives the result's shape. `a` may be a vector or a stack of matrices."""
    if len(b) != 2:
        raise Error(f"the second operand must be a matrix, not of shape {list(b)}")
    shape = matmul_shapes((*a[:-2], *a[-2:][::-1]) if transA else a, b[::-1] if transB else b).result
    if c is not None:
        require_broadcast("the bias", c, shape)
    return shape
