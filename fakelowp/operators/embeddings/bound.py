"""The rule for the SparseLengths operators."""

from dataclasses import replace
from math import prod

import numpy as np

from fakelowp.comparison.bound.claims import Claim, rule
from fakelowp.comparison.bound.intervals import Array, Interval, choose, exactly
from fakelowp.comparison.bound.sums import divided, summed, terms_of
from fakelowp.reference.embeddings import unpack_rows


@rule("SparseLengthsReduce")
def sparse_lengths_reduce(
    claim: Claim,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Interval | None = None,
    *,
    bits: int,
    mean: int,
) -> Interval:
    segment = np.repeat(np.arange(len(lengths)), lengths.astype(np.int64))

    def by_segment(a: Array, b: Array) -> Array:
        terms = a * b
        sums = np.zeros((len(lengths), terms.shape[1]))
        np.add.at(sums, segment, terms)
        return sums

    w = weights[:, None] if weights else exactly(np.ones((len(indices), 1)))
    if bits:
        q, s, b = map(exactly, unpack_rows(table[indices], bits))
        claim = replace(claim, product=claim.step)
        terms = terms_of(claim, claim.step(claim.step(s) * w, 2), q, by_segment)
        terms += terms_of(claim, claim.step(b, 3), w, by_segment)
    else:
        rows = exactly(table[indices]).reshape((len(indices), prod(table.shape[1:])))
        terms = terms_of(claim, claim.input.storing(rows), w, by_segment)
    y = claim.inner(summed(claim, terms))
    if mean:
        y = choose(lengths[:, None] > 0, divided(claim, y, lengths[:, None]), y)
    return y if bits else y.reshape((len(lengths), *table.shape[1:]))
