"""Recorded results, against which guesses are scored on the reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fakelowp.arrays import matmul
from fakelowp.backends.builtin import Emulator, Reference
from fakelowp.comparison.tensor import as_float64, identical
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.model import single_node
from fakelowp.operators.products.records import MATMUL
from fakelowp.probing.devices import Multiplier
from fakelowp.profiles import Arithmetic, Profile
from fakelowp.reference.rounding import stream_of
from fakelowp.reference.sums import dot
from fakelowp.reference.unit import Unit

# Knobs, and ROUNDED: whether a product comes back rounded to the format, or as the accumulator.
Guess = Mapping[str, Any]
ROUNDED = "rounded"

_WRONG_SAMPLES, _RIGHT_SAMPLES = 48, 96


def knobs_of(guess: Guess) -> dict[str, Any]:
    return {name: value for name, value in guess.items() if name != ROUNDED and value is not None}


def arithmetic_of(guess: Guess) -> Arithmetic:
    return Arithmetic(**knobs_of(guess))


def for_terms(guess: Guess, terms: int) -> Guess:
    """The same sum with fewer empty lanes, which is quicker. Adding +0 once does what many times do."""
    lanes, fold = guess.get("lanes") or 1, guess.get("lane_fold")
    size = min(guess.get("block") or -(-terms // (guess.get("split") or 1)), terms)
    if fold == "halves":
        while lanes >= 4 * size:
            lanes = -(-lanes // 2)
    else:
        lanes = min(lanes, 1 + (size if fold == "sequential" else 2 ** (size - 1).bit_length()))
    return {**guess, "lanes": lanes}


def codes(values: np.ndarray) -> np.ndarray:
    """Whole numbers that are equal where `differing` finds no difference."""
    return np.where(np.isnan(values), np.nan, values).astype(np.float64).view(np.int64)


def differing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which elements differ, as a flat mask. Any NaN equals any NaN, and the zeros are distinct."""
    if first.shape != second.shape:
        return np.ones(max(first.size, second.size), bool)
    return ~identical(as_float64(first), as_float64(second))


class Evidence(Protocol):
    @property
    def cost(self) -> float:
        """Roughly the milliseconds that `wrong` takes. Counting these keeps a search repeatable."""

    def wrong(self, guess: Guess) -> np.ndarray: ...

    def sample(self, wrong: np.ndarray, rng: np.random.Generator) -> tuple["Evidence", np.ndarray]:
        """A cheaper stand-in, and how many of these results each of its own stands for."""


@dataclass(frozen=True, eq=False)
class Products:
    """A stack of matrix products."""

    a: np.ndarray
    b: np.ndarray
    results: np.ndarray

    @classmethod
    def measured(cls, device: Multiplier, *operands: tuple[np.ndarray, np.ndarray]) -> "Products":
        a, b = (device.given(np.stack(side)) for side in zip(*operands, strict=True))
        return cls(a, b, np.stack(list(map(device, a, b))))

    @property
    def cost(self) -> float:
        return 0.25 + self.a.shape[-1] * (0.07 + self.results.size * 6e-5)

    def wrong(self, guess: Guess) -> np.ndarray:
        return differing(self.computed(guess), self.results)

    @np.errstate(all="ignore")
    def computed(self, guess: Guess) -> np.ndarray:
        """The reference's results."""
        unit = Unit(arithmetic_of(for_terms(guess, self.a.shape[-1])), stream_of(0))
        sums = dot(unit, unit.input(self.a), unit.input(self.b))
        return unit.result(sums) if guess[ROUNDED] else sums.astype(np.float32)

    def emulated(self, guess: Guess) -> np.ndarray:
        """The emulator's results for the first of the stack."""
        profile, feeds = Profile("guess", knobs=knobs_of(guess)), {"a": self.a[0], "b": self.b[0]}
        if guess[ROUNDED]:
            return Emulator(profile).compile(single_node(MATMUL.name, feeds))(feeds)["y"]
        return matmul(feeds["a"], feeds["b"], profile=profile)

    def sample(self, wrong: np.ndarray, rng: np.random.Generator) -> tuple["Products", np.ndarray]:
        picks, weights = [], []
        for mask, most in ((wrong, _WRONG_SAMPLES), (~wrong, _RIGHT_SAMPLES)):
            picks.append(rng.permutation(np.flatnonzero(mask))[:most])
            weights.append(np.full(len(picks[-1]), mask.sum() / max(len(picks[-1]), 1)))
        return self.picked(np.concatenate(picks)), np.concatenate(weights)

    def picked(self, places: np.ndarray) -> "Products":
        """Some results, as a stack of dot products."""
        stack, row, column = np.unravel_index(places, self.results.shape)
        a, b = self.a[stack, row][:, None], self.b[stack, :, column][..., None]
        return Products(a, b, self.results[stack, row, column][:, None, None])


@dataclass(frozen=True, eq=False)
class Measurement:
    """One run of a graph of one operator."""

    graph: Graph
    feeds: Tensors
    result: np.ndarray
    cost: float = 3

    def wrong(self, guess: Guess) -> np.ndarray:
        program = Reference(Profile("guess", knobs=knobs_of(guess))).compile(self.graph)
        return differing(program(self.feeds)["y"], self.result)

    def sample(self, wrong: np.ndarray, rng: np.random.Generator) -> tuple["Measurement", np.ndarray]:
        return self, np.ones(len(wrong))
