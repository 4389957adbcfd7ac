import random

import pytest

from tests.live import opinfo

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_seeded_part_of_torchs_own_samples_agrees_or_is_refused_by_name():
    outcomes = {
        name: opinfo.outcome(opinfo.ENTRIES[name], 3)
        for name in random.Random(0).sample(sorted(opinfo.ENTRIES), 120)
    }
    others = {name: outcome for name, outcome in outcomes.items() if outcome != "agrees"}
    assert all(outcome.startswith("refused: cannot emulate ") for outcome in others.values()), others
    assert len(others) <= 12
