"""Whether a device gives one dot product the same bits every time, everywhere and in every shape."""

import numpy as np

from fakelowp.probing import experiments
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import differing
from fakelowp.profiles import Format

NONDETERMINISTIC = "it is nondeterministic: the same inputs gave different results"

_HALF, _REPEATS = 8, 3


def inconsistency(device: Multiplier, format: Format, terms: int, rng: np.random.Generator) -> str | None:
    """What no profile can express, in words."""
    shape = (_HALF, terms)
    a = np.vstack([experiments.large_and_small(rng, format, shape, terms // 2), rng.standard_normal(shape)])
    b = np.vstack([experiments.signs(rng, shape), rng.standard_normal(shape)]).T
    whole = device(a, b)
    if any(differing(device(a, b), whole).any() for _ in range(_REPEATS)):
        return NONDETERMINISTIC
    if differing(device(a[::-1], b[:, ::-1])[::-1, ::-1], whole).any():
        return "it depends on position: a dot product changes with its place, as if rounding is stochastic"
    lines = [slice(first, first + 1) for first in (0, _HALF)]
    changed = {
        "one row": any(differing(device(a[each], b), whole[each]).any() for each in lines),
        "one column": any(differing(device(a, b[:, each]), whole[:, each]).any() for each in lines),
        "64 rows and columns": differing(
            device(np.tile(a, (4, 1)), np.tile(b, 4)), np.tile(whole, (4, 4))
        ).any(),
    }
    if shapes := [name for name, differs in changed.items() if differs]:
        return f"it depends on shape: a sum of {terms} terms changes with {' or with '.join(shapes)}"
    return None
