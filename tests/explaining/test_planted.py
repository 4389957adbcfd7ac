"""A sample of the planted faults; scripts/benchmark-explain takes them all, with the full search."""

import pytest

from tests.explaining.planted import explained, is_right
from tests.sweeps.faults import FAULTS


@pytest.mark.parametrize("fault", FAULTS[1::6], ids=lambda fault: fault.name)
def test_the_true_cause_is_listed_and_none_is_invented(fault, tmp_path):
    found = explained(fault, 0, tmp_path, seconds=15, thorough=False)
    assert is_right(fault, found), found.sentence
