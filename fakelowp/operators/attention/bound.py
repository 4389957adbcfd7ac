"""Attention's rule."""

from functools import partial
from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import NAN, ZERO, Interval, also, choose, exactly, hull
from fakelowp.comparison.bound.sums import dot
from fakelowp.operators.activations.bound import softmax
from fakelowp.operators.elementwise.bound import tanh
from fakelowp.reference.attention import heads_of, like_query


@rule("Attention")
def attention(
    claim: Claim,
    *inputs: Any,
    scale: float | None,
    softcap: float,
    qk_matmul_output_mode: int,
    **arrangement: Any,
) -> tuple[Interval, ...]:
    """The inputs are intervals, but for a boolean mask and the lengths."""
    by_field = [
        heads_of(*(x.closed().fields[i] if isinstance(x, Interval) else x for x in inputs), **arrangement)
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
    return (
        claim.wide(y).map(partial(like_query, rank=len(inputs[0].shape))),
        joined("present_key"),
        joined("present_value"),
        exposed,
    )
