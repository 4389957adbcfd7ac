"""Tests a learnt profile: the emulator against the backend, on the sweep's cases."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fakelowp.backends import Backend
from fakelowp.backends.builtin import Emulator
from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.graph import Graph, Tensors
from fakelowp.probing.consistency import NONDETERMINISTIC
from fakelowp.probing.devices import compiled
from fakelowp.probing.evidence import differing
from fakelowp.probing.layers import USES
from fakelowp.probing.match_rates import MatchRate
from fakelowp.profiles import Format, Profile
from fakelowp.profiles.formats import format_of
from fakelowp.strategies import REGIMES, Case, case_at
from fakelowp.strategies.sketch import probes
from fakelowp.strategies.values import draw_values

_DRAWS_PER_CASE, _STRIDE = 5, 4


def row_of(operator: str, graph: Graph) -> str:
    """Where a case counts in a report. Some attributes choose another computation, which is counted apart."""
    last = graph.nodes[-1]
    form = (
        probes.all[operator].apart(**last.settings) if last.op == operator and operator in probes.all else ""
    )
    return f"{operator} {form}".strip()


@dataclass(frozen=True)
class Tester:
    backend: Backend
    dtype: np.dtype
    trials: defaultdict[str, MatchRate]
    rng: np.random.Generator

    def test(self, profile: Profile, operator: str, cases: int) -> None:
        """Each case is compiled once, and run on values from every regime."""
        ran, failures = 0, []
        for case in self._drawn(operator, profile.format, cases):
            row = row_of(operator, case.graph)
            try:
                self._compare(profile, case, row)
                ran += row == operator
            except Unsupported:
                continue
            except BackendFailure as failure:
                failures.append(failure.kind)
            if ran == cases:
                break
        if failures:
            how = " or ".join(sorted(set(failures)))
            self.trials[operator].remarks.append(f"the backend {how} on {len(failures)} of the cases")

    def _drawn(self, operator: str, format: Format, cases: int) -> list[Case]:
        """Most of a sweep's cases are tiny, so the first of these range over the sizes from the largest."""
        seed = int(self.rng.integers(2**32))
        drawn = [
            case_at(operator, seed, index, format=format, dtype=self.dtype, regime="ordinary")
            for index in range(cases * _DRAWS_PER_CASE)
        ]
        drawn.sort(key=lambda case: -next(iter(case.tensors.values())).size)
        return [case for first in range(_STRIDE) for case in drawn[first::_STRIDE]]

    def _compare(self, profile: Profile, case: Case, row: str) -> None:
        graph = case.graph.bound_to(case.feeds)
        program, emulated = compiled(self.backend, graph), Emulator(profile).compile(graph)
        shapes = [array.shape for array in case.tensors.values() if format_of(array.dtype)][:2]
        further = {name for node in graph.nodes for name in node.outputs[1:]}
        for regime, feeds in _in_every_regime(case.feeds, profile.format, self.rng):
            actual, expected = program(feeds), emulated(feeds)
            for name, array in actual.items():
                trial = self.trials[f"{case.operator}, further outputs" if name in further else row]
                wrong = differing(array, expected[name])
                trial.count(wrong, regime, *shapes)
                suspect = wrong.any() and NONDETERMINISTIC not in trial.doubts
                if suspect and differing(array, program(feeds)[name]).any():
                    trial.doubts.append(NONDETERMINISTIC)


def _in_every_regime(
    feeds: Tensors, format: Format, rng: np.random.Generator
) -> Iterator[tuple[str, Tensors]]:
    """After the first input, one without negative values may be a variance or the like, and stays."""
    floats = [name for name, array in feeds.items() if format_of(array.dtype)]
    free = floats[:1] + [name for name in floats[1:] if (feeds[name] < 0).any()]
    for regime in REGIMES:
        drawn = {
            name: draw_values(rng, regime, feeds[name].shape, format, feeds[name].dtype, role=USES[min(i, 2)])
            for i, name in enumerate(free)
        }
        yield regime, feeds | drawn
