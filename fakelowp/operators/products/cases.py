"""Matrix products."""

from math import prod

import numpy as np

from fakelowp.operators.elementwise.cases import broadcast_shape
from fakelowp.operators.movement.cases import reshape_to, swap_last_axes
from fakelowp.strategies.sketch import Drawn, Layer, Probe, Sketch, cases, probes

_WIDTHS = (64, 96, 128, 256, 257, 384, 512, 768, 768, 1000, 1024, 1024, 1024, 2048, 2048, 4096, 4096)
_EQUATIONS = (
    *("ik,kj->ij", "ik,jk->ij", "ki,kj->ji", "bik,bkj->bij", "bhik,bhjk->bhij", "k,k->", "ik,k->i"),
    *(
        "i,j->ij",
        "ij,ij->ij",
        "ikl,klj->ij",
        "ik,kj",
        "...ik,...kj->...ij",
        "ik->i",
        "ij->ji",
        "ik,kj,jl->il",
    ),
)


def weight_scale(terms: int) -> float:
    """A power of two that keeps a sum of this many products near the size of its inputs."""
    return 2.0 ** -(terms.bit_length() // 2)


def _columns(s: Sketch, x: Drawn, least: int = 1) -> int:
    if s.room:
        return s.real_size(
            "columns", _WIDTHS, max(x.size // 256, x.shape[-1] // 4, x.size // x.shape[-1] // 2)
        )
    # A graph goes on from here, and most operators are undefined on nothing.
    return s.size("columns", 1 if s.in_net else least, most=130, beside=x.size // 16)


def _matmul(s: Sketch, x: Drawn) -> Drawn:
    terms, batch = x.shape[-1], x.shape[:-2]
    if s.rarely("b is a vector", 12):
        return s.add("MatMul", [x, s.parameter("b", (terms,), weight_scale(terms))], x.shape[:-1])
    columns = _columns(s, x, least=0)
    other = broadcast_shape(s, "b", batch)
    if prod(batch) == 1 and s.rarely("a is broadcast", 8):
        other = (s.size("batch", most=4),)
    elif batch and not (s.room or s.in_net) and s.rarely("both are broadcast", 6):
        other = (2, *(3 if size == 1 else 1 for size in batch))
    b = s.parameter("b", (*other, terms, columns), weight_scale(terms))
    return s.add("MatMul", [x, b], (*np.broadcast_shapes(batch, other), *x.shape[-2:-1], columns))


def _batch_matmul(s: Sketch) -> Drawn:
    *batch, rows, terms = s.shape((2, 3, 3, 3, 4), main=-1, empty=slice(None))
    size = prod(batch) * rows * terms
    if s.room:
        columns = s.real_size("columns", _WIDTHS, max(size // 256, size // rows, size // terms))
    else:
        columns = s.size("columns", most=130, beside=size // 16)
    operands: list[Drawn] = []
    for label, shape in (("a", (rows, terms)), ("b", (terms, columns))):
        transposed = s.rarely(f"trans_{label}", 3)
        stored = (*batch, *(shape[::-1] if transposed else shape))
        operand = s.parameter(label, stored, weight_scale(terms)) if operands else s.data(label, stored)
        operands.append(swap_last_axes(s, operand) if transposed else operand)
    return s.add("MatMul", operands, (*batch, rows, columns))


def _gemm(s: Sketch, x: Drawn) -> Drawn:
    flips = s.attributes(transA=(None, None, None, 1), transB=(None, 1))
    rows, terms = x.shape[::-1] if flips["transA"] else x.shape
    columns = _columns(s, x._replace(shape=(rows, terms)), least=0)
    b = s.parameter("b", (columns, terms) if flips["transB"] else (terms, columns), weight_scale(terms))
    shape = s.pick("bias", (None, "row", "row", "row", "any"))
    c = None
    if shape:
        c = s.addend("c", (columns,) if shape == "row" else broadcast_shape(s, "c", (rows, columns)))
    factors = s.attributes(alpha=(*[None] * 7, 0.5, -1.3, 2.0), beta=(*[None] * 7, 0.0, 0.3, -2.0))
    return s.add("Gemm", [x, b, c], (rows, columns), **flips, **factors)


def fully_connected(s: Sketch, x: Drawn) -> Drawn:
    """Caffe2's FC."""
    if x.rank != 2:
        x = reshape_to(s, x, (x.shape[0], prod(x.shape[1:])))
    (rows, terms), columns = x.shape, _columns(s, x)
    w = s.parameter("w", (columns, terms), weight_scale(terms))
    return s.add("Gemm", [x, w, s.addend("b", (columns,))], (rows, columns), transB=1)


def _einsum(s: Sketch) -> Drawn:
    equation = s.pick("equation", _EQUATIONS)
    terms, _, result = equation.replace("...", "b").partition("->")
    sizes = {"k": s.real_size("k", _WIDTHS, 256) if s.room else s.size("k", most=300, main=True)}
    for letter in sorted(set(terms) - {",", "k"}):
        if s.room and letter in "ij":
            sizes[letter] = s.real_size(letter, _WIDTHS, max(prod(sizes.values()) // 64, sizes["k"]))
        else:
            sizes[letter] = s.size(
                letter, most=3 if letter in "bhl" else 33, beside=prod(sizes.values()) // 4
            )
    first, *others = (tuple(sizes[letter] for letter in term) for term in terms.split(","))
    operands = [s.data("x", first), *(s.parameter(f"x{i}", shape) for i, shape in enumerate(others, 1))]
    shape = tuple(sizes[letter] for letter in (result if "->" in equation else "ij"))
    return s.add("Einsum", operands, shape, equation=equation)


cases.update(
    {
        "MatMul": Layer(_matmul, (2, 2, 2, 2, 2, 2, 3, 3, 4, 1), main=-1),
        "Gemm": Layer(_gemm, (2,), main=-1),
        "FC": Layer(fully_connected, (2, 2, 2, 2, 3), main=-1, empty=(1,)),
        "BatchMatMul": _batch_matmul,
        "Einsum": _einsum,
    }
)
probes.update(
    {
        "MatMul": Probe(((8, 5), (5, 8)), 5, as_product=lambda a, b: {"a": a, "b": b}),
        "Gemm": Probe(
            ((32, 21), (21, 16), (16,)),
            21,
            ({}, {"alpha": 1.3, "beta": 0.7}),
            as_product=lambda a, b: {"a": a, "b": b},
            apart=lambda alpha, **_: "with alpha" * (alpha != 1),
        ),
    }
)
