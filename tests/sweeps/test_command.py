import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fakelowp.dumps import read_dump
from fakelowp.errors import CompileFailure, Crash, Unsupported
from fakelowp.library.registration import register_operator, unregister
from tests.sweeps.running import CLEAN, FLUSHING, invoke, sweep


@pytest.mark.parametrize("profile", ["nnpi", "glow", "fp16"])
def test_the_emulator_agrees_with_the_reference_on_nets(profile):
    report = sweep(
        "MLP", "ResidualBlock", "DLRM", "--backend", f"emulator:{profile}", "--examples", 4, status=0
    )
    assert (report["examples"], report["resumed"], report["failures"]) == (12, 0, [])
    assert {cell["backends"] for cell in report["operators"]} == {
        f"emulator:{profile} vs reference:{profile}"
    }


def test_a_clean_sweep_prints_a_table_and_leaves_nothing_behind(tmp_path):
    result = invoke("sweep", "fc", "Sqr", "FC", *CLEAN, "--examples", 30)
    assert result.exit_code == 0
    assert ["FC", "30", "30", "0", "0", "0"] in [line.split() for line in result.stdout.splitlines()]
    assert "60 examples: 60 pass. No failures." in result.stdout
    assert not list(tmp_path.iterdir())


def test_flushing_is_found_shrunk_explained_and_replayed_from_elsewhere(tmp_path, monkeypatch):
    backends = "--backend", "emulator:nnpi,subnormals=flush", "--against", "reference:nnpi"
    [failure] = sweep("SpatialBN", *backends, status=1)["failures"]
    assert (failure["op"], failure["status"]) == ("SpatialBN", "new")
    assert failure["cause"][0] == "subnormals=flush"
    assert [str(path) for path in (tmp_path / "loose dumps").iterdir()] == [failure["dump"]]
    assert read_dump(Path(failure["dump"])).feeds["x"].size == 1
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert invoke("replay", failure["dump"]).exit_code == 1


def test_failures_in_nets_are_blamed_on_the_node_and_share_one_dump():
    report = sweep("MLP", "FC", *FLUSHING, "--examples", 30, "--out", "out", status=1)
    [failure] = [each for each in report["failures"] if each["culprit"] == "Gemm"]
    assert failure["found_in"].keys() == {"MLP", "FC"}
    assert len(read_dump(Path(failure["dump"])).graph.nodes) == 1
    assert sum(each["examples"] for each in report["failures"]) == report["verdicts"]["wrong answer"]
    assert len(list(Path("out/dumps").iterdir())) == len(report["failures"])


def test_each_kind_of_result_is_counted_apart(device):
    def fault(graph, outputs):
        assert {array.dtype for array in outputs.values()} == {np.dtype(np.float16)}
        op = graph.nodes[0].op
        if op in ("Sub", "Mul"):
            raise {"Sub": CompileFailure, "Mul": Crash}[op](f"no luck at 0x{id(graph):x}")
        return {name: array[None] for name, array in outputs.items()} if op == "Div" else outputs

    device.fault, device.refuses = fault, ("Relu",)
    report = sweep("Add", "Sub", "Mul", "Div", "Relu", *device.arguments, "--examples", 5, status=1)
    assert {cell["op"]: cell["verdicts"] for cell in report["operators"]} == {
        "Add": {"pass": 5},
        "Sub": {"failed to compile": 5},
        "Mul": {"crashed": 5},
        "Div": {"wrong answer": 5},
        "Relu": {"unsupported": 5},
    }
    assert {each["op"]: each["cause"] for each in report["failures"]} == {
        "Sub": ["failed to compile: no luck at."],
        "Mul": ["crashed: no luck at."],
        "Div": ["wrong shape or type"],
    }


def test_a_backend_that_ran_nothing_is_an_error_even_beside_one_that_passed(device):
    device.refuses = ("Add",)
    result = invoke(
        "sweep", "Add", *device.arguments, "--backend", "reference:fp16", "--examples", 3, "--json"
    )
    assert result.exit_code == 2
    assert "no example ran on device vs" in result.stderr
    assert json.loads(result.stdout)["verdicts"] == {"pass": 3, "unsupported": 3}


def test_a_named_operator_that_is_unsupported_is_an_error_but_one_that_fits_a_pattern_is_not(device):
    device.refuses = ("Sin",)
    options = *device.arguments, "--examples", 3
    report = sweep("Sign", "sin", *options, "--junit", "junit.xml", status=2)
    assert "no example of Sin ran on device vs" in report["error"]
    assert 'errors="1"' in Path("junit.xml").read_text()
    assert sweep("Sign", "S*in", *options, status=0)["verdicts"] == {"pass": 3, "unsupported": 3}


def test_a_sweep_with_no_conclusive_example_is_an_error(device, monkeypatch):
    def no_bound(*arguments):
        raise Unsupported("no rule")

    monkeypatch.setattr("fakelowp.comparison.bound.judgement.enclose", no_bound)
    report = sweep("Softmax", "--backend", "device", "--criterion", "bound", "--examples", 24, status=2)
    assert report["verdicts"] == {"inconclusive": 24}
    assert "conclusive" in report["error"]


def test_an_emulated_profile_is_judged_as_its_own_format_by_the_bound():
    report = sweep("MatMul", "--backend", "reference:bf16", "--against", "exact", "--examples", 24, status=0)
    assert report["verdicts"]["pass"] > 12
    assert report["operators"][0]["max_rel"] != 0


def test_gradients_are_compared_when_asked_for():
    backends = "--backend", "reference:fp16,rounding=toward_zero", "--against", "reference:fp16"
    report = sweep("Mul", *backends, "--gradients", "--examples", 2, status=1)
    assert "x.grad" in read_dump(Path(report["failures"][0]["dump"])).actual


def test_time_alone_can_be_the_budget():
    report = sweep("Add", "Relu", *CLEAN, "--time", "2s", status=0)
    assert report["examples"] == report["verdicts"]["pass"] > 0
    assert "time ran out" in sweep("Add", *CLEAN, "--time", "0.000000001s", status=2)["error"]


def test_shrinking_on_a_slow_compiler_stops_in_time(device, monkeypatch):
    runs = []
    monkeypatch.setattr(
        "fakelowp.strategies.shrinking.time", SimpleNamespace(monotonic=lambda: 50 * len(runs))
    )

    def slow_to_fail(graph, outputs):
        runs.append(graph)
        raise CompileFailure("out of registers")

    device.fault = slow_to_fail
    [failure] = sweep("Conv", *device.arguments, "--examples", 1, status=1)["failures"]
    assert invoke("replay", failure["dump"], "--backend", "reference:fp16").exit_code == 0
    assert len(runs) == 1 + 3 + 3  # the example, its reruns, and the tries that start within two minutes


def test_nights_that_are_too_short_say_so_and_take_the_operators_in_turn(device, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("fakelowp.sweeps.night.time", SimpleNamespace(monotonic=lambda: clock.now))

    def slow(graph, outputs):
        clock.now += 3600
        return outputs

    device.fault = slow
    for reached in ("Abs", "Neg", "Relu"):
        text = invoke("sweep", "Relu", "Abs", "Neg", *device.arguments, "--time", "1h", "--out", "out").stdout
        assert [name for name in ("Abs", "Neg", "Relu") if name in text] == [reached]
        assert "Not reached in the time: 2 operators." in text
    assert "Not reached" not in invoke("report", "out").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["SpacialBN"], "did you mean 'SpatialBN'"),
        (["--backend", "emulator:nnpi,subnormal=flush"], "did you mean 'subnormals'"),
        (["--against", "refrence"], "did you mean 'reference'"),
        (["--backend", "emulator:gone.toml"], "gone.toml"),
        (["--criterion", "ulps:2"], "did you mean 'ulp'"),
        (["--examples", "0"], "no example"),
        (["--examples", "-1"], "examples in the command must be a whole number"),
        (["--time", "soon"], "such as 90s"),
        (["--max-disk", "1kB"], "at least 100kB"),
        (["--dtype", "int8"], "int8"),
        (["--known", "gone.toml"], "cannot read gone.toml"),
        (["--plan", "gone.toml"], "cannot read gone.toml"),
        (["--accept"], "--known"),
        (["--jobs", "2", "--scheduler", "unused"], "not both"),
        (["--out", "a file/out"], "cannot use the folder"),
    ],
)
def test_bad_input_is_named_before_any_work(arguments, message):
    Path("a file").touch()
    result = invoke("sweep", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_baseline_that_has_no_cases_is_named():
    register_operator("MyDropout", lambda call: call.inputs[0], baseline="Dropout")
    try:
        assert "no cases of Dropout, the baseline of MyDropout" in sweep("MyDropout", status=2)["error"]
    finally:
        unregister("MyDropout")
