"""Records of the matrix products."""

from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.shapes import product_shape, require_broadcast
from fakelowp.operators.products.geometry import parse
from fakelowp.records import Trait, record

PRODUCT = Trait.COMPUTES | Trait.PRODUCT | Trait.SUMS | Trait.FOLDS
LINEAR_LAYER = PRODUCT | Trait.PLAIN_SUM | Trait.WEIGHTED


def check_gemm(a: Any, b: Any, c: Any = None, *, transA: int = 0, transB: int = 0, **_: float) -> None:
    """`a` may be a vector or a stack of matrices."""
    if b.ndim != 2:
        raise Error(f"the second operand must be a matrix, not of shape {list(b.shape)}")
    left = (*a.shape[:-2], *a.shape[-2:][::-1]) if transA else a.shape
    shape = product_shape(left, b.shape[::-1] if transB else b.shape)
    if c is not None:
        require_broadcast("the bias", c.shape, shape)


MATMUL = record(
    "MatMul",
    LINEAR_LAYER,
    aliases=("BatchMatMul",),
    check=lambda a, b: product_shape(a.shape, b.shape),
    exact=lambda a, b: a @ b,
)
record(
    "Gemm",
    LINEAR_LAYER,
    attributes={"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0},
    more_knobs=("bias",),
    aliases=("FC",),
    check=check_gemm,
)
record(
    "Einsum",
    PRODUCT | Trait.PLAIN_SUM | Trait.ROUNDS_INSIDE,
    check=lambda *operands, equation: parse(equation, [x.shape for x in operands]),
    exact=lambda *operands, equation: np.einsum(equation, *operands),
)
