"""Pins the bits of every operator under every profile, on both engines.

After a change that is meant to alter bits or cases, run `python -m tests.test_digests` and read the diff.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import fakelowp
from fakelowp.profiles import builtin_names, load_profile
from fakelowp.records import Trait, record_of
from fakelowp.strategies import case_at, operators

PINNED = Path(__file__).with_name("digests.json")
CASES = (0, 13)
# Outside their matrix units, these compute as others do.
ONLY_PRODUCTS = (
    "arm",
    "arm-ebf",
    "blackhole",
    "mi100",
    "mi250",
    "mi300",
    "rdna3",
    "rtx-blackwell",
    "turing",
    "wormhole",
)
# Random graphs are drawn from all operators, so they change whenever one is added.
OPERATORS = [name for name in operators() if name != "Graph"]


def digest(operator, backend, indices=CASES):
    total, format = hashlib.sha256(), str(load_profile(backend.partition(":")[2]).format)
    for index in indices:
        case = case_at(operator, 2024, index, format=format)
        for array in fakelowp.run(case.graph, case.feeds, backend).values():
            wide = array.astype(np.float64)
            total.update(f"{array.dtype}{array.shape}".encode())
            total.update(np.where(np.isnan(wide), np.nan, wide).tobytes())  # a NaN's payload is free
    return total.hexdigest()[:6]


def digests(operator, engine):
    is_product = Trait.PRODUCT in record_of(operator).traits
    profiles = [name for name in builtin_names() if is_product or name not in ONLY_PRODUCTS]
    return " ".join(digest(operator, f"{engine}:{profile}") for profile in profiles)


@pytest.mark.parametrize("engine", ["reference", "emulator"])
def test_no_bit_has_changed(engine):
    pinned = json.loads(PINNED.read_text())
    assert pinned.pop("profiles") == " ".join(builtin_names())
    assert {operator: digests(operator, engine) for operator in OPERATORS} == pinned


if __name__ == "__main__":
    found = {operator: digests(operator, "reference") for operator in OPERATORS}
    PINNED.write_text(json.dumps({"profiles": " ".join(builtin_names()), **found}, indent=0) + "\n")
