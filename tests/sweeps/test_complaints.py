"""One error is one cause, and two errors are two."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fakelowp.checking import Result, Verdict
from fakelowp.errors import BackendFailure
from fakelowp.graph.model import single_node
from fakelowp.sweeps.complaints import complaint, released_complaint
from tests.sweeps.running import sweep

SAMPLES = Path(__file__).parents[1] / "samples"
GRAPH = single_node("Add", {"left": np.ones(1), "right": np.ones(1)})
DEVICE = SimpleNamespace(name="dev,isolate=true")


def error(message, stderr="", verdict=Verdict.RUN_FAILURE):
    return complaint(Result(GRAPH, {}, DEVICE, DEVICE, None, verdict=verdict, message=message, stderr=stderr))


def crash(stderr, signal="SIGABRT", stage="run"):
    stack = 'Fatal Python error: Aborted\n\nCurrent thread 0x7f:\n  File "a.py", line 3 in f'
    return error(
        f"{DEVICE.name} was killed by {signal} during `{stage}`", f"{stderr}\n{stack}", Verdict.CRASH
    )


def glog(time, line, check, frame):
    return (
        f"I0101 compiling {frame}\nF0101 {time} 4711 /build/{line}/Graph.cpp:{line}] Check failed: {check}\n"
        f"*** Check failure stack trace: ***\n    @     0x7f3a{line}  glow::{frame}()"
    )


LONG = " ".join(f"{a}{b}" for a in "abcde" for b in "fghijk")
DIFFERENT = [
    (error("Exception from core.cpp:105:\nnot supported"), error("Exception from core.cpp:105:\nbad heap")),
    (error("In core.cpp:", "In core.cpp:\nnot supported"), error("In core.cpp:", "In core.cpp:\nbad heap")),
    (error("CUDA error (out of memory)"), error("CUDA error (illegal address)")),
    (error("KeyError: 'axis'"), error("KeyError: 'alpha'")),
    (error("failed with code 3"), error("failed with code 7")),
    (error("failed at /a/conv.cpp:1"), error("failed at /a/pool.cpp:1")),
    (error("cannot map input/output"), error("cannot map weight/bias")),
    (error(f"{LONG} this {LONG}"), error(f"{LONG} that {LONG}")),
    (crash("this mode is not supported"), crash("free(): invalid pointer")),
    (crash(glog("1:2", 10, "dims.size() == 4", "f")), crash(glog("1:2", 10, "isa<Float>(in)", "f"))),
    (crash("", "SIGSEGV"), crash("", "SIGBUS")),
]
SAME = [
    (error("'left' has shape [1, 2] at 0x7f01"), error("'right' has shape [3, 4, 5] at 0xbeef")),
    (error("bad input left of float16"), error("bad input right of float32")),
    (error("/tmp/tmpabc/src/core.cpp:105: no"), error("/tmp/tmpxyz/src/core.cpp:112: no")),
    (error("no file /tmp/tmpabc/model.bin"), error("no file /tmp/tmpxyz/model.bin")),
    (error("bad\nframe #0: f() + 0x1 (0x7f in a.so)"), error("bad\nframe #0: g()\nframe #1: h()")),
    (error('File "a.py", line 1, in f\n    g()\nbad'), error('File "b.py", line 2, in g\n    h(x)\nbad')),
    (crash(glog("1:2", 10, "n == 4 (3 vs. 4)", "load")), crash(glog("5:6", 12, "n == 4 (5 vs. 4)", "lower"))),
    (crash("no", stage="supports"), crash("a warning\nno", stage="compile")),
    (crash("loading the driver", "SIGSEGV"), crash("", "SIGSEGV")),
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_different_errors_are_told_apart(first, second):
    assert first != second


@pytest.mark.parametrize(("first", "second"), SAME)
def test_what_varies_between_examples_and_builds_is_left_out(first, second):
    assert first == second


def raising(error):
    def fault(graph, outputs):
        raise error

    return fault


def core_error(why):
    return RuntimeError(f"Exception from core.cpp:105:\n{why}")


def failures(device, *options, status):
    command = "Relu", *device.arguments, "--examples", 3, "--known", "known.toml", "--out", "out"
    return sweep(*command, *options, status=status)["failures"]


@pytest.mark.parametrize(
    ("known", "other"),
    [
        (core_error("this mode is not supported"), core_error("the heap is corrupted")),
        (BackendFailure("it failed"), BackendFailure("it failed\nsince the heap is corrupted")),
    ],
)
def test_a_known_error_does_not_hide_another(device, known, other):
    device.fault = raising(known)
    failures(device, "--accept", status=0)
    assert [each["status"] for each in failures(device, status=0)] == ["still failing"]
    device.fault = raising(other)
    [failure] = failures(device, status=1)
    assert (failure["status"], "the heap is corrupted" in failure["cause"][0]) == ("new", True)


@pytest.mark.parametrize("dumps_are_lost", [False, True])
@pytest.mark.parametrize("change", [lambda y: y[None], lambda y: 1 / 0])
def test_a_known_example_that_fails_in_a_new_way_is_new(device, change, dumps_are_lost, monkeypatch):
    device.fault = raising(core_error("this mode is not supported"))
    failures(device, "--accept", status=0)
    if dumps_are_lost:
        shutil.rmtree("out/dumps")
    monkeypatch.setattr("fakelowp.sweeps.night.NightRun._search", lambda self: None)
    device.fault = lambda graph, outputs: {name: change(y) for name, y in outputs.items()}
    assert [(each["status"], each["known"]) for each in failures(device, status=2)] == [("new", False)]


def test_errors_that_version_1_stored_and_accepted_are_known_again(device):
    """Its sample has a finished night, and one that was interrupted."""
    shutil.copytree(SAMPLES / "sweep-v1-errors", ".", dirs_exist_ok=True)
    device.fault = raising(core_error("this mode is not supported"))
    for _ in range(2):
        [failure] = failures(device, status=0)
        assert (failure["status"], failure["known"]) == ("still failing", True)
        assert "this mode is not supported" in failure["cause"][0]


def test_a_slow_machine_names_a_cause_by_the_same_setting(monkeypatch):
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 0)
    pair = "--backend", "reference:nnpi,subnormals=flush", "--against", "reference:nnpi"
    [failure] = sweep("Relu", *pair, "--examples", 24, status=1)["failures"]
    assert failure["cause"][0] == "subnormals=flush"


def test_a_dump_whose_cause_version_1_named_is_still_failing(device, monkeypatch):
    device.fault = raising(core_error("this mode is not supported"))
    with monkeypatch.context() as patch:
        patch.setattr("fakelowp.sweeps.symptoms.complaint", lambda each: released_complaint(each.headline))
        failures(device, "--accept", status=0)
    [failure] = failures(device, status=0)
    assert (failure["status"], len(failure["cause"])) == ("still failing", 1)
