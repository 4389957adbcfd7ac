"""Rules for the matrix products."""

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import ZERO, Array, Interval, also, hull, rearranged
from fakelowp.comparison.bound.sums import Terms, dot, summed, terms_of, total
from fakelowp.float_flags import blas_matmul
from fakelowp.reference.products import contract

rule("MatMul")(lambda claim, a, b: claim.wide(dot(claim, a, b)))


def biased(claim: Claim, terms: Terms, bias: Interval | None) -> Interval:
    """The bias is one more term, or joins a sum that has been rounded."""
    alone = summed(claim, terms)
    if bias is None:
        return claim.wide(alone)
    afterwards = claim.step(alone).keeping_flags(lambda sums: sums + bias)
    if np.isinf(bias.closed().most).any():
        afterwards = afterwards.flagged((claim.step(alone) + bias).flags)
    return claim.wide(hull(summed(claim, terms + terms_of(claim, bias)), afterwards))


@rule("Gemm")
def gemm(
    claim: Claim,
    a: Interval,
    b: Interval,
    c: Interval | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Interval:
    a, b = a.swapaxes(-1, -2) if transA and len(a.shape) > 1 else a, b.swapaxes(0, 1) if transB else b
    if c is not None and beta != 1:
        c = also(claim.step(claim.scalar(beta) * c), np.array(beta == 0), ZERO)
    if alpha == 1:
        return biased(claim, terms_of(claim, a, b, blas_matmul), c)
    # Either an operand or the sum is scaled.
    factor = claim.scalar(alpha)
    late = claim.step(factor * claim.step(dot(claim, a, b)))
    early = biased(claim, terms_of(claim, claim.step(factor * a), b, blas_matmul), c)
    y = rearranged(claim.wide(late if c is None else late + c), early, claim.result.largest)
    return also(y, np.array(alpha == 0), c or ZERO)


@rule("Einsum")
def einstein_sum(claim: Claim, *operands: Interval, equation: str) -> Interval:
    stages: list[Interval] = []

    def stage(result: Interval) -> Interval:
        stages.append(result)
        return claim.step.storing(claim.wide(result))

    def exact(arrays: list[Array]) -> Array:
        return contract(equation, arrays, lambda x: x.sum(axis=-1), blas_matmul)

    y = contract(equation, operands, lambda x: stage(total(claim, x)), lambda a, b: stage(dot(claim, a, b)))
    if len(stages) < 2:
        return y
    # Another order of contraction cancels elsewhere, and one loop over all indices has more terms.
    count = exact([np.ones(x.shape) for x in operands])
    growth = np.expm1(count * claim.accumulator.unit + len(stages) * claim.step.unit)
    return y.widened(growth * exact([x.most for x in operands]))
