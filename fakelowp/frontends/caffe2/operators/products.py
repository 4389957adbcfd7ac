"""Fully connected layers and matrix products."""

import math
from functools import partial

import numpy as np
from onnx import TensorProto as OnnxTensor

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.draft import Site, Translator


def as_matrix(site: Site, role: str, name: str, axis: int) -> str:
    return name if (site.rank(name), axis) == (2, 1) else site.step(role, "Flatten", name, axis=axis)


def dense_operands(site: Site, transposed: bool = False) -> tuple[str, str, str, tuple[int, ...]]:
    """An FC's X as M×K, W as N×K (or K×N) and b as N, and the shape of its result."""
    x, w, b = site.inputs
    shape = site.shape(x)
    axis = site.axis(len(shape), 1)
    k, n = math.prod(shape[axis:]), math.prod(site.shape(b))
    wanted, given = (k, n) if transposed else (n, k), site.shape(w)
    if math.prod(given) != n * k or (len(given) == 2 and given != wanted):
        raise Error(
            f"{w!r} has the shape {list(given)}, but {x!r} {list(shape)} split at axis {axis} "
            f"and {b!r} {list(site.shape(b))} call for {list(wanted)}"
        )
    if site.dtype(w) == np.float16 and site.dtype(x) == np.float32 and w in site.draft.constants:
        w = site.constant("weight", site.weight(w), np.float32)  # packed, which does not make the net mixed
    matrices = as_matrix(site, "rows", x, axis), site.reshaped("weight", w, wanted)
    return *matrices, site.reshaped("bias", b, (n,)), (*shape[:axis], n)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _fully_connected(site: Site, transposed: bool = False) -> None:
    x, w, b, shape = dense_operands(site, transposed)
    site.finish_as(shape, matrix_shape(shape), "Gemm", x, w, b, transB=int(not transposed))


def _pack(site: Site) -> None:
    """Packing only rounds to fp16, saturating whatever the flags say."""
    site.pinned = "fp16,overflow=saturate"
    (w,) = site.inputs
    if not site.arguments.integer("trans", 1):
        w = site.step("transposed", "Transpose", w)
    site.finish("Cast", w, to=OnnxTensor.FLOAT)


def _oriented(site: Site, side: str, name: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    rank = len(shape)
    if rank < 2 or not site.arguments.integer(f"trans_{side}", 0):
        return name, shape
    order = (*range(rank - 2), rank - 1, rank - 2)
    return site.step(f"transposed_{side}", "Transpose", name, perm=order), tuple(
        shape[axis] for axis in order
    )


def _multiply(site: Site, operands: list[tuple[str, tuple[int, ...]]]) -> None:
    (a, first), (b, second) = (
        _oriented(site, side, *each) for side, each in zip("ab", operands, strict=True)
    )
    described = " and ".join(f"{name!r} {list(site.shape(name))}" for name in site.inputs)
    if not first or not second or first[-1] != second[-min(len(second), 2)]:
        raise Error(f"the shapes of {described} cannot be multiplied")
    if min(len(first), len(second)) > 1 and first[:-2] != second[:-2]:
        np.broadcast_shapes(first[:-2], second[:-2])
        if not site.arguments.integer("broadcast", 0):
            raise Error(f"{described} have unequal batch dimensions, which needs broadcast=1")
    if len(first) == len(second) == 1:
        site.finish_as((1,), (), "MatMul", a, b)
    else:
        site.finish("MatMul", a, b)


def _matmul(site: Site) -> None:
    operands: list[tuple[str, tuple[int, ...]]] = []
    for side, name in zip("ab", site.inputs, strict=True):
        shape = site.shape(name)
        axis = site.axis(len(shape), 1, f"axis_{side}")
        operands.append(
            (as_matrix(site, side, name, axis), (math.prod(shape[:axis]), math.prod(shape[axis:])))
        )
    _multiply(site, operands)


def _batch_matmul(site: Site) -> None:
    _multiply(site, [(name, site.shape(name)) for name in site.inputs])


OPERATORS = {
    "FC": Translator("X W b -> Y", _fully_connected),
    "FCTransposed": Translator("X W b -> Y", partial(_fully_connected, transposed=True)),
    "FbFCPacked": Translator("X W b -> Y", _fully_connected),
    "FbGemmPack": Translator("W -> packed", _pack),
    "MatMul": Translator("A B -> Y", _matmul),
    "BatchMatMul": Translator("A B -> Y", _batch_matmul),
}
