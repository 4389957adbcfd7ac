"""Swept cases on devices that keep to their claims, and sum in different orders."""

import random
from itertools import count

from fakelowp.checking import examine
from fakelowp.graph.precision import float_formats
from fakelowp.profiles import parse_format
from fakelowp.records import Trait, names_with
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import DEFAULT
from fakelowp.strategies.sketch import nets

ORDERS = ("", ",order=pairwise", ",lanes=8", ",block=32", ",split=3,lanes=2,lane_fold=halves")
# The graph's type, the device, and what it claims beyond that type.
DEVICES = [
    *(
        (dtype, profile + order, claim)
        for dtype, profile, claim in (
            ("fp16", "fp16-acc32", ""),
            ("bf16", "bf16", ""),
            ("fp32", "fp32", ""),
            ("fp16", "fp16", ":fp16"),
        )
        for order in ORDERS
    ),
    ("fp16", "a100", ""),
    ("fp16", "h100", ":h100"),
    ("fp16", "fp16-acc32,fma=false,bias=after_rounding", ":fp16"),
]
# Only a sum has an order, so those operators come more often.
OPERATORS = [*DEFAULT, *[name for name in (*names_with(Trait.SUMS), *nets.all) if name in DEFAULT] * 3]


def findings(seed, criterion="noise"):
    choices = random.Random(seed)
    for index in count():
        operator, (dtype, device, claim) = choices.choice(OPERATORS), choices.choice(DEVICES)
        case = case_at(operator, seed, index, format=dtype, dtype=dtype)
        if case.blueprint.room and choices.random() < 0.9:  # these take thirty times as long
            continue
        if float_formats(case.graph) != {parse_format(dtype)}:  # its types claim more than the device has
            claim = f":{device}"
        finding = examine(case.graph, case.feeds, f"reference:{device}", "exact", criterion + claim)
        yield (operator, seed, index, dtype, case.regime), finding
