"""Gradients of the matrix products."""

import numpy as np

from fakelowp.operators.backward import Backward, gradient


def _matmul(b: Backward) -> list[str]:
    left, right = map(b.shape, b.inputs)
    rows, columns = (1, *left) if len(left) == 1 else left, (*right, 1) if len(right) == 1 else right
    batch = np.broadcast_shapes(rows[:-2], columns[:-2])
    dy = b.reshape(b.dy, (*batch, rows[-2], columns[-1]))
    d_left = b("MatMul", dy, b.swap(b.reshape(b.inputs[1], columns), len(columns)))
    d_right = b("MatMul", b.swap(b.reshape(b.x, rows), len(rows)), dy)
    return [
        b.reshape(b.unbroadcast(d_left, (*batch, *rows[-2:]), rows), left),
        b.reshape(b.unbroadcast(d_right, (*batch, *columns[-2:]), columns), right),
    ]


def _gemm(b: Backward) -> list[str]:
    left, right, alpha = b.x, b.inputs[1], b.settings["alpha"]
    flip_left, flip_right = b.settings["transA"], b.settings["transB"]
    d_left = (
        b("Gemm", right, b.dy, alpha=alpha, transA=flip_right, transB=1)
        if flip_left
        else b("Gemm", b.dy, right, alpha=alpha, transB=1 - flip_right)
    )
    d_right = (
        b("Gemm", b.dy, left, alpha=alpha, transA=1, transB=flip_left)
        if flip_right
        else b("Gemm", left, b.dy, alpha=alpha, transA=1 - flip_left)
    )
    return [d_left, d_right, *b.broadcast_back("", "", b("Mul", b.dy, b.settings["beta"]))[2:]]


gradient.update({"MatMul": _matmul, "Gemm": _gemm})
