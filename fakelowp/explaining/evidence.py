"""Recorded runs of a graph, and whether a profile reproduces them."""

import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fakelowp.backends.builtin import Emulator, Reference
from fakelowp.comparison.tensor import as_float64, identical
from fakelowp.errors import Error
from fakelowp.explaining.inputs import with_constants
from fakelowp.graph import Graph, Tensors
from fakelowp.profiles import Profile

_MOST_ELEMENTS_FOR_REFERENCE = 2**16
_SECONDS_TO_COMPILE = 0.03
_SECONDS_TO_DESCRIBE = 0.6

Program = Callable[[Tensors], Tensors | None]


class Run(NamedTuple):
    feeds: Tensors  # may also hold other values for constants
    outputs: Tensors


class Runner:
    """Runs one graph under many profiles.

    The emulator compiles a kernel for each new rounding. On a small graph the reference, which gives
    the same bits, is done sooner.
    """

    def __init__(self, graph: Graph, feeds: Tensors, base: Profile) -> None:
        self.graph = graph
        size = sum(array.size for array in (*feeds.values(), *graph.constants.values()))
        self._by_reference = size <= _MOST_ELEMENTS_FOR_REFERENCE
        seconds = math.inf
        if self._by_reference:
            start = time.process_time()
            self.program(base)(feeds)
            seconds = time.process_time() - start
            self._by_reference = seconds < _SECONDS_TO_COMPILE
        # How many runs are cheap enough to describe a failure by, once the search has had its time.
        self.affordable = int(_SECONDS_TO_DESCRIBE / max(seconds, 1e-6)) if self._by_reference else None

    def program(self, profile: Profile, emulated: bool = False) -> Program:
        """It gives None where the profile is impossible, or cannot run the graph."""
        emulated |= not self._by_reference or profile.everywhere.get("rounding") == "stochastic"
        backend = (Emulator if emulated else Reference)(profile)
        compiled = lru_cache(maxsize=1)(backend.compile)

        def run(feeds: Tensors) -> Tensors | None:
            try:
                return compiled(with_constants(self.graph, feeds))(feeds)
            except Error:
                return None

        return run


def _fits_shapes(computed: Tensors, recorded: Tensors) -> bool:
    return all(array.shape == recorded[name].shape for name, array in computed.items())


def reproduces(program: Program, run: Run) -> bool:
    """Values count, not dtypes: a profile with a wider format gives its results in a wider type."""
    computed = program(run.feeds)
    return (
        computed is not None
        and _fits_shapes(computed, run.outputs)
        and all(
            identical(as_float64(array), as_float64(run.outputs[name])).all()
            for name, array in computed.items()
        )
    )


def progress(before: Tensors | None, after: Tensors | None, recorded: Tensors) -> float:
    """The correlation, by signs, between what a change did and what it should have done."""
    if not (before and after and _fits_shapes(before, recorded) and _fits_shapes(after, recorded)):
        return 0.0
    start, reached, goal = (
        np.concatenate([as_float64(outputs[name]) for name in before])
        for outputs in (before, after, recorded)
    )
    moved, should_move = ~identical(start, reached), ~identical(start, goal)
    signs = np.where((reached > start) == (goal > start), 1, -1) + identical(reached, goal)
    return float(signs[moved & should_move].sum()) / math.sqrt(moved.sum() * should_move.sum() or 1)


def count_reproduced(program: Program, runs: Sequence[Run]) -> int:
    return sum(reproduces(program, run) for run in runs)
