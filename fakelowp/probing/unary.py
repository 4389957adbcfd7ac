"""Learns a unary function: from its formula if that gives the same bits, and else as a measured table."""

from typing import Any

import numpy as np

from fakelowp.backends import Backend
from fakelowp.probing import layers, moves
from fakelowp.probing.devices import compiled, operator_graph
from fakelowp.probing.evidence import Guess, Measurement, differing
from fakelowp.probing.match_rates import MatchRate
from fakelowp.probing.search import KnobSearch
from fakelowp.profiles import Table
from fakelowp.profiles.tables import ENTRIES, TABLE_FORMATS
from fakelowp.records import Trait, names_with, record_of
from fakelowp.strategies.sketch import Probe, probes

UNARY = names_with(Trait.UNARY)
_SAMPLED = np.union1d(np.arange(0, ENTRIES, 23), np.arange(0, ENTRIES, 128))  # with the infinities


def learn_unary(
    backend: Backend, dtype: np.dtype, operator: str, base: Guess, trial: MatchRate, rng: np.random.Generator
) -> tuple[Guess, Table | None]:
    format, layer = base["format"], Probe()
    tiers = [layers.tiers(operator, layer, ())[0], moves.general_roundings]
    if format not in TABLE_FORMATS:
        search = KnobSearch(rng, layers.EFFORT, layers.record(backend, dtype, operator, layer, format, rng))
        guess = search.tidied(search.fit(base, tiers), base)
        if search.misses(guess, 0):
            trial.doubts.append(f"no formula fits, and {format} has too many values for a table")
        return guess, None

    with np.errstate(all="ignore"):
        x = np.arange(ENTRIES, dtype=np.uint16).view(format.dtype).astype(dtype)
        x[np.isnan(x)] = np.nan  # a profile has no signalling NaN

    def measured(**attributes: Any) -> np.ndarray:
        return compiled(backend, operator_graph(operator, {"x": x}, **attributes))({"x": x})["y"]

    def run(inputs: np.ndarray, results: np.ndarray) -> Measurement:
        return Measurement(operator_graph(operator, {"x": inputs}), {"x": inputs}, results, cost=1)

    y = measured()
    if y.shape != x.shape:
        trial.doubts.append(f"its result has the shape {list(y.shape)}, for an input of {list(x.shape)}")
        return base, None
    search = KnobSearch(rng, layers.EFFORT, [run(x[_SAMPLED], y[_SAMPLED])])
    guess = search.tidied(search.fit(base, tiers), base)
    if search.misses(guess, 0):  # a rounding mode that only comes closer is chance
        guess = search.tidied(search.fit(base, tiers[:1]), base)
    if not (misses := int(run(x, y).wrong(guess).sum())):
        trial.remarks.append(f"the formula gives all {ENTRIES:,} measured results")
        return guess, None
    changed = {
        name: 0.3 for name, value in record_of(operator).attributes.items() if isinstance(value, float)
    }
    changed |= probes.all.get(operator, layer).variants[0]
    if changed and differing(measured(**changed), y).any():
        trial.doubts.append(
            f"the formula misses {misses:,} of {ENTRIES:,} inputs, and a table has no attributes"
        )
        return guess, None
    trial.remarks.append(f"a measured table; the formula misses {misses:,} of {ENTRIES:,} inputs")
    with np.errstate(all="ignore"):
        table = Table.of(format, np.where(np.isnan(y), np.nan, y))
    # The table has the flushing and the saturation in it, and must see every input.
    return {**base, "subnormals": "keep", "overflow": "inf"}, table
