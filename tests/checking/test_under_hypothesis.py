import time

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import DeadlineExceeded, Flaky, Unsatisfiable

import fakelowp
from fakelowp.dumps import read_dump
from fakelowp.graph.model import single_node
from tests.checking.cases import Device, stalling_sum

seeded = settings(derandomize=True, database=None, max_examples=30, phases=[Phase.generate, Phase.shrink])


def check_relu(size, device):
    feeds = {"x": np.ones(size, np.float32)}
    fakelowp.check(single_node("Relu", feeds), feeds, device, "reference:nnpi", "exact")


def drop_tail(outputs, graph):
    outputs["y"][16:] = 0


def test_only_the_shrunk_example_is_dumped(dump_dir):
    @seeded
    @given(st.integers(1, 500))
    def user_test(size):
        check_relu(size, Device(tamper=drop_tail))

    with pytest.raises(fakelowp.Mismatch, match="only in element 16, the last") as caught:
        user_test()
    assert list(dump_dir.iterdir()) == [caught.value.dump]
    assert read_dump(caught.value.dump).feeds["x"].shape == (17,)


def test_a_failure_that_never_recurs_still_leaves_its_dump(dump_dir):
    faults = [drop_tail]

    @seeded
    @given(st.integers(20, 30))
    def user_test(size):
        check_relu(size, Device(tamper=faults.pop() if faults else None))

    with pytest.raises(Flaky):
        user_test()
    assert len(list(dump_dir.iterdir())) == 1


class SlowToCompile(Device):
    def compile(self, graph):
        time.sleep(0.3)
        return super().compile(graph)


def test_time_in_a_check_trips_neither_the_deadline_nor_a_health_check():
    @settings(seeded, max_examples=5, deadline=200, suppress_health_check=[])
    @given(st.integers(1, 500))
    def user_test(size):
        check_relu(size, SlowToCompile())

    user_test()


def test_the_users_own_time_still_counts():
    @settings(seeded, max_examples=1, deadline=20)
    @given(st.just(1))
    def user_test(size):
        check_relu(size, Device())
        time.sleep(0.1)

    with pytest.raises(DeadlineExceeded):
        user_test()


def test_a_test_with_no_conclusive_example_does_not_pass():
    @seeded
    @given(st.sampled_from([3000, 4000]))
    def user_test(k):
        fakelowp.check(*stalling_sum(k), "emulator:fp16", "exact", "bound:fp16")

    with pytest.raises(Unsatisfiable):
        user_test()
