"""A right answer always lies within the bound."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakelowp.backends import load_backend
from fakelowp.comparison.bound import judge
from fakelowp.comparison.bound.claims import rule
from fakelowp.comparison.bound.intervals import Interval, between, exactly, hull, maximum
from fakelowp.records import Trait, names_with, record_of
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import DEFAULT
from tests.reference.running import one_node

PROFILES = [
    "fp16",
    "nnpi",
    "glow",
    "h100",
    "bf16,lanes=4",
    "fp32,order=pairwise",
    "fp16,rounding=toward_zero",
    "fp16,subnormals=flush,overflow=saturate",
    "fp16,rounding=stochastic",
]


def test_every_operator_has_a_rule():
    assert set(rule.all) >= {name for name in names_with(Trait.COMPUTES) if not record_of(name).body}


def summed_in_any_order(terms, accumulator, random):
    """Adds two of the remaining values at a time, which reaches every tree."""
    pool = [accumulator(term) for term in terms]
    chain = random.random() < 0.5
    while len(pool) > 1:
        first = pool.pop(-1 if chain else random.randrange(len(pool)))
        second = pool.pop(random.randrange(len(pool)))
        pool.append(accumulator(float(first) + float(second)))
    return pool[0]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    pairs=st.lists(
        st.tuples(*[st.floats(width=16) | st.floats(-4, 4, width=16)] * 2), min_size=1, max_size=12
    ),
    repeats=st.sampled_from([1, 1, 30]),
    claim=st.sampled_from(
        [("fp16", np.float16), (None, np.float32), ("bf16,accumulator=bf16", ml_dtypes.bfloat16)]
    ),
    random=st.randoms(use_true_random=True),
)
def test_every_order_of_summation_passes(pairs, repeats, claim, random):
    profile, accumulator = claim
    stored = np.float16 if accumulator is np.float32 else accumulator
    with np.errstate(all="ignore"):
        a, b = np.tile(np.transpose(pairs), repeats).astype(stored)
        products = a.astype(np.float64) * b.astype(np.float64)
        results = np.array([summed_in_any_order(products, accumulator, random) for _ in range(8)]).astype(
            stored
        )
    assert judge(*one_node("MatMul", np.tile(a, (8, 1)), b), {"y": results}, profile)["y"].ok.all()


@pytest.mark.parametrize("op", DEFAULT)
def test_a_profile_lies_within_its_own_bound(op):
    conclusive = 0
    for index, profile in enumerate(PROFILES):
        case = case_at(op, 0, index)
        outputs = load_backend(f"reference:{profile}").compile(case.graph)(case.feeds)
        judgements = judge(case.graph, case.feeds, outputs, profile).values()
        assert all(each.ok.all() for each in judgements), (profile, case.regime)
        conclusive += all(each.meaningful for each in judgements)
    assert conclusive


POINTS = [-np.inf, -3.0, -0.5, 0.0, 2.0, np.inf]


def holds(x: Interval, values):
    x = x.closed()
    return np.where(np.isnan(values), x.nan, (x.lower <= values) & (values <= x.upper)).all()


@pytest.mark.parametrize(
    ("on_intervals", "on_numbers"),
    [(Interval.__add__, np.add), (Interval.__mul__, np.multiply), (maximum, np.maximum), (maximum, np.fmax)],
)
@np.errstate(all="ignore")
def test_interval_arithmetic_with_special_values(on_intervals, on_numbers):
    ranges = [
        (between(*ends), [p for p in POINTS if ends[0] <= p <= ends[1]])
        for ends in itertools.combinations_with_replacement(POINTS, 2)
    ]
    sets = [*ranges, (exactly(np.nan), [np.nan]), (hull(exactly(np.nan), exactly(2)), [np.nan, 2.0])]
    for (a, in_a), (b, in_b) in itertools.product(sets, repeat=2):
        assert holds(on_intervals(a, b), on_numbers.outer(in_a, in_b)), (in_a, in_b)
