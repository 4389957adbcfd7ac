"""MatMul, Gemm and Einsum."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from fakelowp.profiles import Arithmetic
from fakelowp.reference.rounding import Array, stream_of
from fakelowp.reference.sums import dot, total
from fakelowp.reference.unit import Unit, operator


@np.errstate(all="ignore")
def matmul(a: Array, b: Array, c: Array | None, arithmetic: Arithmetic) -> Array:
    """MatMul's accumulators, as float32, starting from c, which has the result's shape."""
    unit = Unit(arithmetic, stream_of(arithmetic.seed))
    a, b = a if arithmetic.activations else unit.input(a), b if arithmetic.weights else unit.input(b)
    return _accumulators(unit, a, b, c).astype(np.float32)


def _accumulators(unit: Unit, a: Array, b: Array, c: Array | None = None) -> Array:
    """A vector is a matrix of one row on the left, and of one column on the right."""
    added = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    left, right = np.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    return dot(unit, left, right, None if c is None else np.expand_dims(c, added)).squeeze(added)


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
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Array:
    if c is not None and beta != 1:
        c = unit.mul(beta, c) if beta else None
    left = a[None] if a.ndim == 1 else a.mT if transA else a
    y = affine(unit, left, b.T if transB else b, c, alpha)
    return y[0] if a.ndim == 1 else y


@operator("Einsum")
def einstein_sum(unit: Unit, *operands: Array, equation: str) -> Array:
    R = unit.result
    return R(contract(equation, operands, lambda x: R(total(unit, x)), lambda a, b: R(dot(unit, a, b))))


def _indices(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are named by their distance from its end, so that ellipses broadcast."""
    before, dots, after = text.partition("...")
    hidden = range(rank - len(before) - len(after), 0, -1) if dots else ()
    return [*before, *map(str, hidden), *after]


def contract(
    equation: str, operands: Sequence[Any], add: Callable[[Any], Any], multiply: Callable[[Any, Any], Any]
) -> Any:
    """Einsum from left to right. `add` sums the rows of a matrix, and `multiply` takes two stacks of them."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    named = [(x, _indices(text, len(x.shape))) for x, text in zip(operands, given.split(","), strict=True)]
    pairs = [pair for x, axes in named for pair in zip(axes, x.shape, strict=True)]
    sizes = dict.fromkeys(dict(pairs), 1) | {index: size for index, size in pairs if size != 1}
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in sizes if given.count(each) == each.isalpha() == 1))
    output = _indices(wanted, sum(map(str.isdigit, sizes)) + len(wanted.replace("...", "")))

    def varying(x: Any, axes: list[str]) -> list[str]:
        """The indices that x is not broadcast along, with those that it repeats last."""
        own = [index for index, size in zip(axes, x.shape, strict=True) if size == sizes[index]]
        return sorted(dict.fromkeys(own), key=lambda index: own.count(index) > 1)

    def table(x: Any, axes: list[str], *groups: list[str]) -> Any:
        """The element at every value of the indices, with an axis for each group of them."""
        order = [index for group in groups for index in group]
        grid = dict(zip(order, np.indices([sizes[index] for index in order], sparse=True), strict=True))
        at = tuple(
            grid[index] if size == sizes[index] else 0 for index, size in zip(axes, x.shape, strict=True)
        )
        return x[at].reshape([prod(sizes[index] for index in group) for group in groups])

    def shaped(x: Any, axes: list[str]) -> tuple[Any, list[str]]:
        return x.reshape([sizes[index] for index in axes]), axes

    indices = [varying(*each) for each in named]
    for at, own in enumerate(indices):
        later = set(output).union(*indices[at + 1 :])
        shared = [index for index in own if index in later.union(*indices[:at])]
        alone = [index for index in own if index not in shared]
        operand = shaped(add(table(*named[at], shared, alone)), shared) if alone else named[at]
        if not at:
            result, held = operand, shared
            continue
        batch = [index for index in held if index in shared and index in later]
        terms = [index for index in held if index in shared and index not in later]
        rows, columns = [i for i in held if i not in shared], [i for i in shared if i not in held]
        held = batch + rows + columns
        result = shaped(
            multiply(table(*result, batch, rows, terms), table(*operand, batch, terms, columns)), held
        )
    return table(*result, *([index] for index in output))
