"""Attention's rule."""

from functools import partial
from typing import Any

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import NAN, ZERO, Array, Interval, also, choose, exactly, hull
from fakelowp.comparison.bound.sums import TILE, dot, tiled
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
    softmax_precision: int | None,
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

    queries, k, v = joined("query"), joined("key").swapaxes(2, 3), joined("value")
    factor = 1 / np.sqrt(queries.shape[3]) if scale is None else scale
    root, cap = claim.scalar(np.sqrt(abs(factor))), claim.scalar(softcap)
    scaled_k, shape = claim.step(k * root), (*queries.shape[:3], k.shape[3])

    def tile(heads: slice, rows: slice) -> Interval:
        """The results, and then the exposed scores, side by side."""

        def cut(x: Array) -> Array:
            return np.broadcast_to(x, shape)[:, heads, rows]

        q = queries[:, heads, rows]
        early = dot(claim, claim.step(q * root * exactly(np.sign(factor))), scaled_k[:, heads])
        scores = capped = claim.step(
            hull(early, claim.inner(dot(claim, q, k[:, heads])) * claim.scalar(factor))
        )
        if softcap > 0:
            capped = claim.step(cap * claim.step(tanh(claim, claim.step(scores / cap, 2))))
        masked = capped if lowest.bias is None else claim.step(capped + joined("bias").map(cut))
        # A key may be ruled out by adding -inf.
        invalid = masked.nan | (masked.closed().upper == np.inf)
        masked = choose(cut(lowest.allowed), masked, exactly(-np.inf).flagged(NAN * invalid))
        p = also(claim.step(softmax(claim, masked)), cut(lowest.unattended), ZERO)
        p = choose(cut(highest.unattended), ZERO, p)
        y = claim.wide(dot(claim, p, v[:, heads], sparse=True))
        exposed = (scores, capped, masked, p)[qk_matmul_output_mode]
        return Interval(*(np.concatenate(pair, 3) for pair in zip(y.fields, exposed.fields, strict=True)))

    most = max(TILE // max(shape[0] * shape[3], 1), k.shape[2], 1)  # queries at once

    def of_heads(heads: slice) -> Interval:
        return tiled(claim, partial(tile, heads), shape[2], most, axis=2)

    both = tiled(claim, of_heads, shape[1], most // max(shape[2], 1), axis=1)
    y = both[..., : v.shape[3]].map(partial(like_query, rank=len(inputs[0].shape)))
    return y, joined("present_key"), joined("present_value"), both[..., v.shape[3] :]
