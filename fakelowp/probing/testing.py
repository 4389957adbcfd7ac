"""Tests a learnt profile: the emulator against the backend, on the sweep's cases."""

from collections.abc import Iterator

import numpy as np

from fakelowp.backends import Backend
from fakelowp.backends.builtin import Emulator
from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.graph import Tensors
from fakelowp.probing.consistency import NONDETERMINISTIC
from fakelowp.probing.devices import compiled
from fakelowp.probing.evidence import differing
from fakelowp.probing.layers import ROLES
from fakelowp.probing.trial import Trial
from fakelowp.profiles import Format, Profile
from fakelowp.profiles.formats import format_of
from fakelowp.strategies import REGIMES, Case, case_at
from fakelowp.strategies.values import draw_values

_DRAWS_PER_CASE = 3


def try_out(
    backend: Backend,
    dtype: np.dtype,
    profile: Profile,
    operator: str,
    cases: int,
    trial: Trial,
    rng: np.random.Generator,
) -> None:
    """Each case is compiled once, and run on values from every regime."""
    seed, ran, failures = int(rng.integers(2**32)), 0, []
    for index in range(cases * _DRAWS_PER_CASE):
        case = case_at(operator, seed, index, format=profile.format, dtype=dtype, regime="ordinary")
        try:
            _compare(backend, profile, case, trial, rng)
            ran += 1
        except Unsupported:
            continue
        except BackendFailure as failure:
            failures.append(failure.kind)
        if ran == cases:
            break
    if failures:
        trial.remarks.append(
            f"the backend {' or '.join(sorted(set(failures)))} on {len(failures)} of the cases"
        )


def _compare(backend: Backend, profile: Profile, case: Case, trial: Trial, rng: np.random.Generator) -> None:
    graph = case.graph.bound_to(case.feeds)
    program, emulated = compiled(backend, graph), Emulator(profile).compile(graph)
    shapes = [array.shape for array in case.tensors.values() if format_of(array.dtype)][:2]
    for regime, feeds in _in_every_regime(case.feeds, profile.format, rng):
        actual = program(feeds)
        wrong = _differences(actual, emulated(feeds))
        trial.count(wrong, regime, *shapes)
        if (
            wrong.any()
            and NONDETERMINISTIC not in trial.doubts
            and _differences(actual, program(feeds)).any()
        ):
            trial.doubts.append(NONDETERMINISTIC)


def _differences(first: Tensors, second: Tensors) -> np.ndarray:
    return np.concatenate([differing(array, second[name]) for name, array in first.items()])


def _in_every_regime(
    feeds: Tensors, format: Format, rng: np.random.Generator
) -> Iterator[tuple[str, Tensors]]:
    """After the first input, one without negative values may be a variance or the like, and stays."""
    floats = [name for name, array in feeds.items() if format_of(array.dtype)]
    free = floats[:1] + [name for name in floats[1:] if (feeds[name] < 0).any()]
    for regime in REGIMES:
        drawn = {
            name: draw_values(
                rng, regime, feeds[name].shape, format, feeds[name].dtype, role=ROLES[min(i, 2)]
            )
            for i, name in enumerate(free)
        }
        yield regime, feeds | drawn
