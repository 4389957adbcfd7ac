"""Finds the roundings of all sites at once, by ruling out every combination that a result refutes.

One site's rounding can pass for the next one's, so a search that changes a few knobs at a time can
stop short. There are millions of combinations, but a dot product takes only a few values at each site.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from fakelowp.probing import experiments, formats, moves
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import ROUNDED, Guess, Products, arithmetic_of, codes, for_terms
from fakelowp.probing.trees import IN_INDEX_ORDER
from fakelowp.profiles import Format, Rounding
from fakelowp.reference.rounding import round_to, stream_of
from fakelowp.reference.sums import accumulate
from fakelowp.reference.unit import Unit

_WITNESSES = 32
_MOST_ORDERS = 6
_SHORT = 40
_ROUNDING_COST = 0.05  # in the units of `Evidence.cost`


class Sieve:
    """`singles` are sums of one term. `effort` limits all of its work together."""

    def __init__(
        self, device: Multiplier, singles: Products, rng: np.random.Generator, effort: float
    ) -> None:
        self._device, self._singles, self._rng, self._effort = device, singles, rng, effort
        # Results that refuted an earlier guess are likely to refute the next.
        self._witnesses: list[Products] = []

    @cached_property
    def _inputs(self) -> dict[Format, list[Rounding]]:
        close = Products.measured(self._device, experiments.close_factors(self._rng))
        return formats.input_roundings(self._singles, close)

    def fit(self, guess: Guess, orders: Sequence[Guess], evidence: Sequence[Products]) -> Guess | None:
        """A guess that gives every result, if one is found. Those like `guess` are tried first."""
        spared = self._effort / 3  # for evidence that is still to come
        for format, accumulator, order in self._outlines(guess, orders, evidence):
            if self._effort < spared:
                break
            left = _Combinations.of(self._inputs[format], accumulator, order)
            if found := self._sifted(left, evidence):
                return found
        return None

    def unrounded(self, guess: Guess, evidence: Sequence[Products]) -> Guess | None:
        """A guess with the same formats and order whose accumulators are the results, if there is one."""
        if guess["format"] not in self._inputs:
            return None
        left = _Combinations.of(
            self._inputs[guess["format"]], arithmetic_of(guess).for_sums.format, _order(guess)
        )
        return self._sifted(replace(left, results=[None], alive=left.alive[..., :1]), evidence)

    def _outlines(
        self, guess: Guess, orders: Sequence[Guess], evidence: Sequence[Products]
    ) -> Iterator[tuple[Format, Format, Guess]]:
        own = _order(guess)
        plain = [each for each in (own, *(o for o in orders if o != own)) if not each["alignment_bits"]]
        likely, ranked = formats.likely_accumulators(guess, evidence, self._rng), []
        for i, format in enumerate(sorted(self._inputs, key=lambda each: each != guess["format"])):
            for (j, accumulator), (k, order) in product(
                enumerate(formats.accumulators(evidence, format, likely)), enumerate(plain[:_MOST_ORDERS])
            ):
                ranked.append(((i + 1) ** 2 * (j + 1) * (k + 1) ** 2, (format, accumulator, order)))
        return (outline for _, outline in sorted(ranked, key=lambda each: each[0]))

    def _sifted(self, left: "_Combinations", evidence: Sequence[Products]) -> Guess | None:
        pending = sorted(self._witnesses, key=lambda each: each.a.shape[-1] > _SHORT)
        while self._effort > 0:
            if not pending:
                guess = left.plainest()
                if not (new := self._against(guess, evidence)):
                    return guess
                # Any short sums thin out the combinations that a long one would have to be run on.
                thinning = evidence if new.a.shape[-1] > _SHORT else []
                pending = [*(self._some(each) for each in thinning if each.a.shape[-1] <= _SHORT), new]
                self._witnesses += pending
            witness = pending.pop(0)
            if witness.a.shape[-1] > _SHORT:
                left = left.with_few_flushes()
            self._effort -= left.cost(witness)
            left = left.fitting(witness)
            if not left.alive.size:
                self._witnesses = [witness, *(each for each in self._witnesses if each is not witness)]
                break
        return None

    def _some(self, evidence: Products) -> Products:
        return evidence.picked(self._rng.integers(evidence.results.size, size=2 * _WITNESSES))

    def _against(self, guess: Guess, evidence: Sequence[Products]) -> Products | None:
        for each in evidence:
            self._effort -= each.cost
            if len(wrong := np.flatnonzero(each.wrong(guess))):
                return each.picked(self._rng.permutation(wrong)[:_WITNESSES])
        return None


@dataclass(frozen=True)
class _Combinations:
    """`alive` has an axis for each list. A rounding of None is one that does not happen."""

    terms: list[tuple[Rounding, Rounding | None]]  # of inputs and of products
    sums: list[Guess]
    results: list[Rounding | None]
    alive: np.ndarray

    @classmethod
    def of(cls, inputs: list[Rounding], accumulator: Format, order: Guess) -> "_Combinations":
        optional = [None, *formats.roundings(inputs[0].format)]
        joins = moves.FAMILIES["subnormals"] if order != IN_INDEX_ORDER else (None,)
        sums: list[Guess] = [
            {**order, "accumulator": accumulator, **_knobs("accumulator_", each), "block_subnormals": join}
            for each, join in product(formats.roundings(accumulator), joins)
        ]
        terms = list(product(inputs, optional))
        return cls(terms, sums, optional, np.ones((len(terms), len(sums), len(optional)), bool))

    def cost(self, witness: Products) -> float:
        full, terms = arithmetic_of(self.sums[0]), witness.a.shape[-1]
        size = min(full.block or -(-terms // full.split), terms)
        within = size.bit_length() if full.order == "pairwise" else size / full.lanes + min(full.lanes, size)
        additions = len(self.sums) * 2 * (within + terms / size)
        return _ROUNDING_COST * (additions + 2 * len(self.results) + len(self.terms) / 2)

    @np.errstate(all="ignore")
    def fitting(self, witness: Products) -> "_Combinations":
        """Those that give all results of a stack of dot products."""
        terms, wanted = self._terms(witness.a[:, 0], witness.b[..., 0]), codes(witness.results.ravel())
        # Each dot product's distinct lists of terms are summed once.
        keyed = np.dstack([codes(terms), np.broadcast_to(wanted, terms.shape[:2])])
        keys = keyed.view(f"V{keyed[0, 0].nbytes}").ravel()
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        distinct = np.ascontiguousarray(terms.reshape(len(keys), -1)[first].T)
        sums = np.stack([_summed(each, distinct) for each in self.sums], axis=1)
        values, where = np.unique(codes(sums), return_inverse=True)
        values = values.view(np.float64)
        ends = [round_to(values, each) if each else values.astype(np.float32) for each in self.results]
        right = codes(np.stack(ends, axis=1))[where] == wanted[first % len(wanted), None, None]
        packed = np.packbits(right, axis=-1)[which.reshape(terms.shape[:2])]
        fits = np.unpackbits(np.bitwise_and.reduce(packed, axis=1), axis=-1, count=len(self.results))
        return self._only(self.alive & fits.view(bool))

    def _terms(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        inputs, products = (
            {each: place for place, each in enumerate(dict.fromkeys(site))}
            for site in zip(*self.terms, strict=True)
        )
        exact = np.stack([round_to([a, b], each).prod(axis=0, dtype=np.float64) for each in inputs])
        rounded = [round_to(exact, each) if each else exact for each in products]
        return np.stack([rounded[products[j]][inputs[i]] for i, j in self.terms])

    def _only(self, alive: np.ndarray) -> "_Combinations":
        i, j, k = (np.flatnonzero(alive.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
        return _Combinations(
            [self.terms[each] for each in i],
            [self.sums[each] for each in j],
            [self.results[each] for each in k],
            alive[i][:, j][..., k],
        )

    def with_few_flushes(self) -> "_Combinations":
        """Where short sums leave flushing open, a long one adds only the NaN of an overflow to flush."""
        sites, of_nan = ("accumulator_subnormals", "block_subnormals"), moves.FAMILIES["subnormals"][-1]
        plainest = self.plainest()
        kept = [all(each[site] in (plainest[site], of_nan) for site in sites) for each in self.sums]
        return self._only(self.alive & np.array(kept)[:, None])

    def plainest(self) -> Guess:
        """Of those with the fewest roundings, one with the most defaults."""
        term = next((place for place, (_, products) in enumerate(self.terms) if not products), 0)
        summing, result = np.argwhere(self.alive[term])[0]
        (inputs, products), results = self.terms[term], self.results[result]
        return {
            "format": inputs.format,
            **_knobs("", results or inputs),
            **_knobs("input_", inputs),
            **(_knobs("product_", products) if products else {}),
            **self.sums[summing],
            "fma": not products,
            ROUNDED: bool(results),
        }


def _order(guess: Guess) -> Guess:
    return {name: guess.get(name, plain) for name, plain in IN_INDEX_ORDER.items()}


def _knobs(site: str, rounding: Rounding) -> Guess:
    values = rounding.mode, rounding.subnormals, rounding.overflow
    return {site + family: value for family, value in zip(moves.FAMILIES, values, strict=True)}


def _summed(summing: Guess, terms: np.ndarray) -> np.ndarray:
    unit = Unit(arithmetic_of(for_terms(summing, len(terms))), stream_of(0))
    return accumulate(unit, np.zeros(terms.shape[1], np.float32), terms)
