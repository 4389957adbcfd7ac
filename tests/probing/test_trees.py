"""The symbolic trees, against real sums on the reference."""

import numpy as np
import pytest

from fakelowp.probing import trees
from fakelowp.profiles import Arithmetic
from fakelowp.profiles.formats import FP32
from fakelowp.reference import matmul


def test_a_small_term_survives_exactly_when_the_tree_says():
    rng, terms = np.random.default_rng(0), 45
    orders = trees.all_orders(terms)
    orders = orders[(orders["kind"] < trees.CORE) | (orders["kind"] == trees.CORE) & (orders["block"] > 0)]
    outcomes = set()
    for kind in range(trees.CORE + 1):
        for order in rng.choice(orders[orders["kind"] == kind], (12, 1)):
            triples = rng.permuted(np.tile(np.arange(terms), (200, 1)), axis=1)[:, :3]
            a = np.zeros((len(triples), terms))
            np.put_along_axis(a, triples, [2.0**15, -(2.0**15), 2.0**-14], axis=1)
            arithmetic = Arithmetic(accumulator=FP32, **trees.as_changes(order)[0])
            survived = matmul(a, np.ones(terms), None, arithmetic) != 0
            assert np.array_equal(trees.survives(order, terms, triples.T)[0], survived), order
            outcomes |= set(survived)
    assert outcomes == {False, True}


@pytest.mark.parametrize("site", ["accumulator", "block"])
def test_a_term_outlives_nan_exactly_when_the_tree_says(site):
    rng, terms = np.random.default_rng(0), 45
    orders = trees.all_orders(terms)
    orders = orders[(orders["kind"] < trees.CORE) & (orders["block"] > 0) & (orders["lanes"] < 9)]
    outcomes = set()
    for order in rng.choice(orders, (40, 1)):
        triples = rng.permuted(np.tile(np.arange(terms), (200, 1)), axis=1)[:, :3]
        a = np.zeros((len(triples), terms))
        np.put_along_axis(a, triples, [np.nan, np.nan, 1], axis=1)
        knobs = {f"{site}_subnormals": "flush_unsigned_and_nan", **trees.as_changes(order)[0]}
        outlived = matmul(a, np.ones(terms), None, Arithmetic(**knobs)) == 1
        expected = trees.outlives_nan(order, terms, triples.T, in_lanes=site == "accumulator")
        assert np.array_equal(expected[0], outlived), order
        outcomes |= set(outlived)
    assert outcomes == {False, True}
