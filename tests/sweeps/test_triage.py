import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fakelowp.sweeps.known import Known, marked
from fakelowp.sweeps.records import Cause, Example
from fakelowp.sweeps.triage import faults, severity
from tests.sweeps.running import sweep


@pytest.fixture(autouse=True)
def without_the_search_for_pairs_of_settings(monkeypatch):
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 0.05)


def off_by_far(*operators):
    def fault(graph, outputs):
        if graph.nodes[0].op not in operators:
            return outputs
        return {name: np.where(abs(y) < 9, np.float16(99), y) for name, y in outputs.items()}

    return fault


@pytest.fixture
def night(device):
    def run(*arguments, status, operators=("Add", "Relu")):
        report = sweep(
            *operators, *device.arguments, "--examples", 2, "--out", "out", *arguments, status=status
        )
        run.report = report
        return {each["op"]: each["status"] for each in report["failures"] + report["fixed"]}

    return run


def test_failures_are_followed_from_night_to_night(device, night):
    device.fault = off_by_far("Add")
    assert night(status=1) == {"Add": "new"}
    dump = night.report["failures"][0]["dump"]
    device.fault = off_by_far("Add", "Relu")
    assert night(status=1) == {"Add": "still failing", "Relu": "new"}
    assert (night.report["night"], night.report["seed"], night.report["resumed"]) == (2, 1, 0)
    assert dump in [each["dump"] for each in night.report["failures"]]
    device.fault = off_by_far("Relu")
    assert night(status=1) == {"Add": "fixed", "Relu": "still failing"}
    assert night(status=0, operators=["Add"]) == {}
    device.fault = off_by_far()
    assert night(status=0) == {"Relu": "fixed"}
    assert night(status=0) == {}
    assert not list(Path("out/dumps").iterdir())


def test_an_old_failure_is_replayed_first_and_counts_although_no_example_finds_it(device, night):
    device.fault = off_by_far("Relu")
    night(status=1)
    sizes = []

    def only_at_first(graph, outputs):
        sizes.append(sum(array.size for array in outputs.values()))
        return off_by_far("Relu")(graph, outputs) if len(sizes) <= 3 else outputs

    device.fault = only_at_first
    assert night(status=1) == {"Relu": "still failing"}
    assert (sizes[:3], night.report["verdicts"]) == ([1, 1, 1], {"pass": 4})


def test_a_failure_that_never_recurs_is_flaky_and_keeps_what_was_recorded(device, night):
    runs = itertools.count()
    device.fault = lambda graph, outputs: off_by_far("Add")(graph, outputs) if next(runs) == 0 else outputs
    assert night(status=1) == {"Add": "flaky"}
    assert (np.load(Path(night.report["failures"][0]["dump"], "actual.npz"))["add"] == 99).any()


def test_an_old_failure_that_now_fails_at_times_is_flaky(device, night):
    device.fault = off_by_far("Add")
    night(status=1)
    runs = itertools.count()
    device.fault = lambda graph, outputs: outputs if next(runs) % 2 else off_by_far("Add")(graph, outputs)
    assert night(status=1) == {"Add": "flaky"}


def test_a_lost_dump_is_made_again(device, night):
    device.fault = off_by_far("Add")
    night(status=1)
    shutil.rmtree("out/dumps")
    assert night(status=1) == {"Add": "still failing"}
    assert Path(night.report["failures"][0]["dump"]).is_dir()


def test_known_failures_keep_the_status_at_0_until_something_new_appears(device, night):
    Path("known.toml").write_text("# ours\n")
    device.fault = off_by_far("Add")
    night("--known", "known.toml", status=1)
    night("--known", "known.toml", "--accept", status=0)
    assert Path("known.toml").read_text().startswith("# ours\n")
    assert night("--known", "known.toml", status=0) == {"Add": "still failing"}
    assert night.report["failures"][0]["known"]

    device.fault = off_by_far("Add", "Relu")
    night("--known", "known.toml", status=1)
    assert {each["op"]: each["known"] for each in night.report["failures"]} == {"Add": True, "Relu": False}

    device.fault = lambda graph, outputs: {name: y[None] for name, y in outputs.items()}
    night("--known", "known.toml", status=1, operators=["Add"])


def test_a_known_failure_can_be_written_by_hand(device, night):
    device.fault = off_by_far("Add", "Relu")
    Path("known.toml").write_bytes('[[Failure]]\r\nBackend = "dev*"\r\noperator = "add"\r\n'.encode("utf-16"))
    night("--known", "known.toml", status=1)
    assert {each["op"]: each["known"] for each in night.report["failures"]} == {"Add": True, "Relu": False}


def test_disk_use_is_capped_and_other_files_are_spared(device, night):
    operators = ["Add", "Sub", "Mul", "Div", "Relu", "Neg", "Abs", "Floor", "Ceil", "Sign"]
    device.fault = off_by_far(*operators)
    Path("out/dumps/mine").mkdir(parents=True)
    assert len(night("--max-disk", "100kB", status=1, operators=operators)) == 10
    assert 0 < sum(each["dump"] is None for each in night.report["failures"]) < 10
    device.fault = off_by_far()
    for _ in range(15):
        night("--max-disk", "100kB", status=0, operators=operators)
        assert sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file()) <= 100_000
    assert night.report["seed"] == 15
    assert Path("out/dumps/mine").is_dir()


def test_a_known_failure_does_not_hide_a_second_one_in_its_operator(monkeypatch):
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 2.0)
    command = (
        "Mul",
        "--backend",
        "reference:chip.toml",
        "--against",
        "reference:fp16",
        "--known",
        "known.toml",
    )
    Path("chip.toml").write_text('base = "fp16"\nsubnormals = "flush"')
    sweep(*command, "--out", "out", "--accept", status=0)
    [failure] = sweep(*command, "--out", "out", status=0)["failures"]
    assert failure["cause"][0] == "subnormals=flush"
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 0.05)
    Path("chip.toml").write_text('base = "fp16"\nsubnormals = "flush"\nrounding = "nearest_away"')
    assert sweep(*command, "--out", "out", status=1)["failures"][0]["status"] == "new"


def test_a_known_symptom_does_not_cover_a_graver_one_beside_it():
    example = Example(1, 1, "Add", 0, 0, "")
    cause = Cause("device vs exact", "Add", "wrong answer", ["large error", "subnormals"], example, {}, 1)
    assert not marked(cause, [Known(cause="subnormals")]).known
    assert marked(cause, [Known(cause="subnormals"), Known(cause="large error")]).known
    explained = replace(cause, signs=["subnormals=flush", "input_subnormals=flush"])
    assert marked(explained, [Known(cause="input_subnormals=flush")]).known


@pytest.mark.parametrize("dumps_are_lost", [False, True])
def test_a_failure_is_not_fixed_by_being_refused(device, night, dumps_are_lost):
    device.fault = off_by_far("Add")
    night(status=1)
    if dumps_are_lost:
        shutil.rmtree("out/dumps")
    device.refuses = ("Add",)
    assert night(status=2) == {}
    assert "no example of Add" in night.report["error"]
    device.refuses = ()
    assert night(status=1) == {"Add": "still failing"}


def test_one_fault_is_one_cause_and_the_gravest_comes_first():
    def cause(culprit, sign, verdict="wrong answer"):
        return Cause("pair", culprit, verdict, [sign], Example(1, 1, culprit, 0, 0, ""), {culprit: 1}, 1)

    causes = [
        *(cause(each, "subnormals=flush") for each in ("Abs", "Neg")),
        cause("Max", "NaN or infinity"),
        replace(cause("Softplus", "functions=glow"), symptom="NaN or infinity"),
        *(cause("Conv", each) for each in ("sign of zero", "large error")),
        *(cause(each, "crashed: SIGSEGV.", "crashed") for each in ("Relu", "Tanh")),
    ]
    assert [(severity(group[0]), [each.culprit for each in group]) for group in faults(causes)] == [
        ("crash", ["Relu"]),
        ("crash", ["Tanh"]),
        ("gross error", ["Conv", "Conv"]),
        ("NaN policy", ["Max"]),
        ("NaN policy", ["Softplus"]),
        ("last bits", ["Abs", "Neg"]),
    ]
