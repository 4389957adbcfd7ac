import pytest

from tests.sweeps.faults import FAULTS, Fault


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_each_planted_fault_is_caught_within_200_examples(fault):
    for seed in (0, 1):
        _, finding = fault.first_catch(seed, examples=200)
        assert finding.verdict == "wrong answer"


@pytest.mark.parametrize("operator", sorted({fault.operator for fault in FAULTS}))
def test_the_backend_that_hosts_the_faults_raises_no_alarm_without_one(operator):
    assert Fault("none", operator, "nnpi").first_catch(0, examples=12) is None


def test_uniform_inputs_miss_a_wrong_table_entry():
    [fault] = [fault for fault in FAULTS if fault.name == "one wrong table entry"]
    assert fault.first_catch(0, examples=200, uniform=True) is None
