"""Improves a guess, one move at a time, until it reproduces the evidence."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np

from fakelowp.probing.evidence import ROUNDED, Evidence, Guess, arithmetic_of
from fakelowp.probing.moves import FAMILIES, NO_SITES, SITES, with_results
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import FP32, FP64

# The changes that are worth trying from a guess.
Tier = Callable[[Guess], Iterable[Guess]]
Kind = TypeVar("Kind", bound=Evidence)

_EVIDENCE_PER_TIER = 3
_MOST_FINALISTS, _ENOUGH_FINALISTS = 10, 3
_DEFAULTS = Arithmetic()


class KnobSearch(Generic[Kind]):
    """`effort` limits all of its work together, in the units of `Evidence.cost`."""

    def __init__(self, rng: np.random.Generator, effort: float, evidence: Iterable[Kind]) -> None:
        self.evidence: list[Kind] = []
        self.add(*evidence)
        self._rng, self._effort = rng, effort

    def add(self, *evidence: Kind) -> None:
        self.evidence = sorted([*self.evidence, *evidence], key=lambda each: each.cost)

    def misses(self, guess: Guess, most: float = np.inf) -> int:
        """How many results the guess gets wrong. Counting stops once there are more than `most`."""
        return sum(int(mask.sum()) for mask in self._masks(guess, most))

    def _masks(self, guess: Guess, most: float = np.inf) -> list[np.ndarray]:
        masks = []
        for each in self.evidence:
            self._effort -= each.cost
            masks.append(each.wrong(guess))
            most -= masks[-1].sum()
            if most < 0:
                break
        return masks

    def fit(self, guess: Guess, tiers: Sequence[Tier]) -> Guess:
        """A later tier is tried only when no earlier one helps."""
        masks = self._masks(guess)
        while any(mask.any() for mask in masks):
            steps = (self._step(guess, masks, tier) for tier in tiers)
            if not (step := next(filter(None, steps), None)):
                break
            guess, masks = step
        return guess

    def _step(
        self, guess: Guess, masks: list[np.ndarray], tier: Tier
    ) -> tuple[Guess, list[np.ndarray]] | None:
        distinct = {_effect(guess): guess}
        for change in tier(guess):
            distinct.setdefault(_effect({**guess, **change}), {**guess, **change})
        candidates = list(distinct.values())[1:]
        failing = [(each, mask) for each, mask in zip(self.evidence, masks, strict=True) if mask.any()]
        best, fewest, tried = None, sum(int(mask.sum()) for mask in masks), set()
        for evidence, mask in failing[:_EVIDENCE_PER_TIER]:
            finalists = [each for each in self._promising(candidates, evidence, mask) if each not in tried]
            for place, index in enumerate(finalists[:_MOST_FINALISTS], 1):
                tried.add(index)
                found = self._masks(candidates[index], fewest - 1)
                if (count := sum(int(each.sum()) for each in found)) < fewest:
                    best, fewest = (candidates[index], found), count
                if best and (place >= _ENOUGH_FINALISTS or not fewest):
                    break
            if best:
                break
        return best

    def _promising(self, candidates: list[Guess], evidence: Evidence, wrong: np.ndarray) -> list[int]:
        """The candidates that seem to do better on this evidence, the best first."""
        sample, weights = evidence.sample(wrong, self._rng)
        if len(candidates) * sample.cost > self._effort / 3:  # leaves some for the other tiers
            return []
        self._effort -= len(candidates) * sample.cost
        estimates = np.array([weights @ sample.wrong(candidate) for candidate in candidates])
        return [
            int(each) for each in np.argsort(estimates, kind="stable") if estimates[each] < wrong.sum() - 0.5
        ]

    def tidied(self, guess: Guess, base: Guess) -> Guess:
        """The guess without the knobs that the evidence does not call for, where it differs from `base`."""
        if guess.get("accumulator") == FP64 and self.misses(guess, 0):
            guess = {**guess, "accumulator": FP32}  # fp64 is merely the closest to any unknown order
        fewest = self.misses(guess)
        # Where nothing fits, a knob that gains little is likely to have fitted noise.
        allowed = fewest + fewest // 10
        for family in FAMILIES:
            if any(guess.get(site) for site in SITES[family]):
                options = [{**guess, **with_results(guess, family, value)} for value in FAMILIES[family]]
                fitting = [each for each in options if self.misses(each, fewest) <= fewest]
                guess = min(fitting, key=lambda each: self._oddness(each, family), default=guess)
        ways: list[Guess] = [{}]
        if ROUNDED in guess and not fewest and not self.misses({**guess, ROUNDED: not guess[ROUNDED]}, 0):
            ways.append({ROUNDED: not guess[ROUNDED]})  # it fits whether or not results are rounded

        def fits(option: Guess, most: int) -> bool:
            return all(self.misses({**option, **way}, most) <= most for way in ways)

        if guess.get("subnormals", "").startswith("flush_"):
            signed = {**guess, "subnormals": "flush"}
            guess = signed if fits(signed, fewest) else guess
        for name in sorted(guess.keys() - {ROUNDED, "format"}, key=lambda name: (name in FAMILIES, name)):
            plainer = {**guess, name: base.get(name)}
            if _effect(plainer) == _effect(guess) or fits(plainer, allowed):
                guess = plainer
        return without_defaults(guess)

    def _oddness(self, guess: Guess, family: str) -> tuple[bool, bool, int]:
        """Best fits whether or not results are rounded; next best rounds them as it does inputs."""
        either = ROUNDED not in guess or not self.misses({**guess, ROUNDED: not guess[ROUNDED]}, 0)
        return not either, bool(guess.get(f"input_{family}")), sum(bool(guess.get(s)) for s in SITES[family])


def without_defaults(guess: Guess) -> Guess:
    return {
        name: value
        for name, value in guess.items()
        if value is not None and (name in (ROUNDED, "format") or value != getattr(_DEFAULTS, name))
    }


def _effect(guess: Guess) -> tuple[object, ...]:
    """Equal for guesses that only spell the same arithmetic differently."""
    full = arithmetic_of(guess)
    sites = full.for_input(), full.for_products, full.for_sums, full.for_block_totals
    rest = arithmetic_of({**guess, **NO_SITES, "accumulator": None})
    return guess.get(ROUNDED), sites, rest
