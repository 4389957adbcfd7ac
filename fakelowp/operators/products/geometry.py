"""Einsum as diagonals, transposes, plain sums and batched matrix products."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING

from fakelowp.errors import Error
from fakelowp.graph.shapes import Shape

if TYPE_CHECKING:
    from fakelowp.emulator.tensors import Tensor

Labels = list[str]

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


def einsum(
    equation: str,
    operands: Sequence[Tensor],
    total: Callable[[Tensor], Tensor],
    product: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Contracts from left to right.

    `total` sums the rows of a matrix, for the indices that one operand alone has. `product`
    multiplies (batch, M, K) by (batch, K, N).
    """
    terms, output, sizes = parse(equation, [operand.shape for operand in operands])
    distinct = [_distinct(*pair, sizes) for pair in zip(operands, terms, strict=True)]
    labels_of = [labels for _, labels in distinct]

    def grouped(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        order = [labels.index(label) for group in groups for label in group]
        return x.transpose(order).reshape([prod(sizes[label] for label in group) for group in groups])

    def ungrouped(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
        return x.reshape([sizes[label] for label in labels]), labels

    def summed(position: int) -> tuple[Tensor, Labels]:
        x, labels = distinct[position]
        elsewhere = set(output).union(*labels_of[:position], *labels_of[position + 1 :])
        kept = [label for label in labels if label in elsewhere]
        alone = [label for label in labels if label not in elsewhere]
        return ungrouped(total(grouped(x, labels, kept, alone)), kept) if alone else (x, labels)

    a, left = summed(0)
    for position in range(1, len(operands)):
        b, right = summed(position)
        later = set(output).union(*labels_of[position + 1 :])
        batch = [label for label in left if label in right and label in later]
        inner = [label for label in left if label in right and label not in later]
        rows = [label for label in left if label not in right]
        columns = [label for label in right if label not in left]
        matrices = product(grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns))
        a, left = ungrouped(matrices, batch + rows + columns)
    return a.transpose([left.index(label) for label in output])


def _distinct(x: Tensor, labels: Labels, sizes: dict[str, int]) -> tuple[Tensor, Labels]:
    """Drops the axes that broadcast, and takes the diagonal of each repeated index."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    x = x.reshape([sizes[label] for label in labels])
    for repeated in dict.fromkeys(labels):
        while labels.count(repeated) > 1:
            first = labels.index(repeated)
            second = labels.index(repeated, first + 1)
            x = x.diagonal(0, first, second)
            labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated]
    return x, labels


def parse(equation: str, shapes: list[Shape]) -> tuple[list[Labels], Labels, dict[str, int]]:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    if len(texts) != len(shapes) or not all(re.fullmatch(_TERM, text) for text in (*texts, wanted)):
        raise Error(f"{equation!r} is not an equation for {len(shapes)} operands")
    terms, sizes = [], dict[str, int]()
    for text, shape in zip(texts, shapes, strict=True):
        labels = _labels(text, len(shape) - len(text.replace(".", "")))
        if len(labels) != len(shape):
            raise Error(f"{text!r} in {equation!r} does not suit the shape {list(shape)}")
        for label, size in zip(labels, shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise Error(f"an index of {equation!r} has the sizes {sizes[label]} and {size}")
        terms.append(labels)
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    output = _labels(wanted, sum(label.isdigit() for label in sizes))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise Error(f"the result of {equation!r} repeats an index, or has one that no operand has")
    return terms, output, sizes


def _labels(text: str, hidden: int) -> Labels:
    """An ellipsis becomes numbers that count from its last axis, so that ellipses broadcast."""
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(hidden if ellipsis else 0, 0, -1)), *after]
