"""Recognises the built-in matrix units whose stages the search does not try."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from fakelowp.probing import experiments, moves
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import ROUNDED, Guess, Products
from fakelowp.profiles import KNOBS, Format, Rounding, builtin_names, load_builtin
from fakelowp.profiles.formats import FP32
from fakelowp.reference.rounding import round_to

_TERMS, _SIDE = 96, 8


@cache
def _units() -> dict[Format, list[tuple[str, Guess]]]:
    units: dict[Format, list[tuple[str, Guess]]] = {}
    for profile in map(load_builtin, builtin_names()):
        for core in profile.tensor_cores:
            if not {"block_sum", "join", "alignment"} & core.knobs.keys():
                continue
            phases = KNOBS["fidelity"].values[::-1] if core.knobs.get("core_products") == "phased" else [None]
            own = {"tininess": profile.knobs.get("tininess"), "accumulator": core.accumulator, **core.knobs}
            for each in moves.grid(format=core.formats, fidelity=phases, **{ROUNDED: (False, True)}):
                units.setdefault(each["format"], []).append((profile.name, {**own, **each}))
    return units


def _telling(format: Format, rng: np.random.Generator) -> Iterator[experiments.Operands]:
    """Sums that cancel exactly, so that even a rounded result is all error, and some that do not."""
    top = min(format.max_exponent - 1, 7)
    a, b = (
        round_to(np.ldexp(rng.uniform(-2, 2, shape), top - rng.integers(0, 13, shape)), Rounding(format))
        for shape in ((_SIDE, _TERMS), (_TERMS, _SIDE))
    )
    order, half = rng.permutation(_TERMS), _TERMS // 2
    yield np.c_[a[:, :half], -a[:, :half]][:, order], np.r_[b[:half], b[:half]][order]
    # One sum ends a single step below zero, where a unit may wrap round.
    a, b = a / 2**top, b / 2**top
    a[0], b[:, 0] = 0, 0
    a[0, [0, 8, 16]], b[[0, 8, 16], 0] = (-1, -(2**-12), 1), (1, 2**-11, 1)
    yield a, b


def known_units(device: Multiplier) -> Iterator[tuple[str, Guess]]:
    """The profiles and knobs that give the device's results, on sums where a plain chain does not."""
    rng = np.random.default_rng(0)
    singles = cache(lambda: Products.measured(device, experiments.single_products(rng)))
    for format, units in _units().items():
        sums = Products.measured(device, *_telling(format, rng))
        for name, guess in units:
            plain = {"format": format, "accumulator": FP32, ROUNDED: guess[ROUNDED]}
            if not sums.wrong(guess).any() and sums.wrong(plain).any() and not singles().wrong(guess).any():
                yield name, {knob: value for knob, value in guess.items() if value is not None}
