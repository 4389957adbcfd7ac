"""Rules for matrix products, convolutions, Einsum and Attention."""

from math import prod
from typing import Any

import numpy as np

from fakelowp.comparison.bound.activations import softmax
from fakelowp.comparison.bound.claims import Claim
from fakelowp.comparison.bound.elementwise import tanh
from fakelowp.comparison.bound.intervals import (
    NAN,
    ZERO,
    Array,
    Interval,
    also,
    choose,
    exactly,
    hull,
    rearranged,
)
from fakelowp.comparison.bound.rules import rule
from fakelowp.comparison.bound.sums import Terms, dot, summed, terms_of, total
from fakelowp.comparison.bound.windows import under_taps
from fakelowp.float_flags import blas_matmul
from fakelowp.graph.layouts.attention import arrange_heads
from fakelowp.graph.layouts.convolution import conv_windows, transposed_as_conv
from fakelowp.graph.layouts.einsum import einsum
from fakelowp.graph.layouts.taps import tap_positions

rule("MatMul")(lambda claim, a, b: claim.wide(dot(claim, a, b)))


def _biased(claim: Claim, terms: Terms, bias: Interval | None) -> Interval:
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
        return _biased(claim, terms_of(claim, a, b, blas_matmul), c)
    # Either an operand or the sum is scaled.
    factor = claim.scalar(alpha)
    late = claim.step(factor * claim.step(dot(claim, a, b)))
    early = _biased(claim, terms_of(claim, claim.step(factor * a), b, blas_matmul), c)
    y = rearranged(claim.wide(late if c is None else late + c), early, claim.result.largest)
    return also(y, np.array(alpha == 0), c or ZERO)


@rule("Conv")
def conv(
    claim: Claim, x: Interval, w: Interval, b: Interval | None = None, *, group: int, **placement: Any
) -> Interval:
    windows = conv_windows(x.shape, w.shape, None, group, **placement)
    filters, length = w.shape[0] // group, prod(w.shape[1:])
    patches = under_taps(x, tap_positions(x.shape[2:], windows))
    patches = patches.reshape((x.shape[0], group, length, prod(windows.counts)))
    terms = terms_of(claim, w.reshape((group, filters, length)), patches, blas_matmul, sparse=True)
    y = _biased(claim, terms, b and b.reshape((group, filters, 1)))
    return y.reshape((x.shape[0], w.shape[0], *windows.counts))


@rule("ConvTranspose")
def conv_transpose(
    claim: Claim, x: Interval, w: Interval, b: Interval | None = None, **attributes: Any
) -> Interval:
    spread, flipped, placements = zip(
        *(transposed_as_conv(*pair, **attributes) for pair in zip(x.fields, w.fields, strict=True)),
        strict=True,
    )
    return conv(claim, Interval(*spread), Interval(*flipped), b, **placements[0])


@rule("Einsum")
def einstein_sum(claim: Claim, *operands: Interval, equation: str) -> Interval:
    stages: list[Interval] = []

    def stage(result: Interval) -> Interval:
        stages.append(result)
        return claim.step.storing(claim.wide(result))

    def exact(arrays: list[Array]) -> Array:
        return einsum(equation, arrays, lambda x: x.sum(axis=-1), blas_matmul)

    y = einsum(equation, operands, lambda x: stage(total(claim, x)), lambda a, b: stage(dot(claim, a, b)))
    if len(stages) < 2:
        return y
    # Another order of contraction cancels elsewhere, and one loop over all indices has more terms.
    count = exact([np.ones(x.shape) for x in operands])
    growth = np.expm1(count * claim.accumulator.unit + len(stages) * claim.step.unit)
    return y.widened(growth * exact([x.most for x in operands]))


@rule("Attention", arrays=(6,))
def attention(
    claim: Claim,
    *inputs: Any,
    scale: float | None,
    softcap: float,
    qk_matmul_output_mode: int,
    softmax_precision: int | None,
    **arrangement: Any,
) -> tuple[Interval, ...]:
    """The inputs are intervals, but for a boolean mask and the lengths."""
    by_field = [
        arrange_heads(
            *(x.closed().fields[i] if isinstance(x, Interval) else x for x in inputs), **arrangement
        )
        for i in range(len(ZERO.fields))
    ]
    lowest, highest = by_field[:2]

    def joined(name: str) -> Interval:
        return Interval(*(getattr(heads, name) for heads in by_field))

    q, k = joined("query"), joined("key").swapaxes(2, 3)
    scale = 1 / np.sqrt(q.shape[3]) if scale is None else scale
    root = claim.scalar(np.sqrt(abs(scale)))
    early = dot(claim, claim.step(q * root * exactly(np.sign(scale))), claim.step(k * root))
    scores = claim.step(hull(early, claim.inner(dot(claim, q, k)) * claim.scalar(scale)))
    capped, cap = scores, claim.scalar(softcap)
    if softcap > 0:
        capped = claim.step(cap * claim.step(tanh(claim, claim.step(scores / cap, 2))))
    masked = capped if lowest.bias is None else claim.step(capped + joined("bias"))
    # A key may be ruled out by adding -inf.
    invalid = masked.nan | (masked.closed().upper == np.inf)
    masked = choose(lowest.allowed, masked, exactly(-np.inf).flagged(NAN * invalid))
    p = also(claim.step(softmax(claim, masked)), lowest.unattended, ZERO)
    p = choose(highest.unattended, ZERO, p)
    y = dot(claim, p, joined("value"), sparse=True)
    exposed = (scores, capped, masked, p)[qk_matmul_output_mode]
    return claim.wide(y).map(lowest.merged), joined("present_key"), joined("present_value"), exposed
