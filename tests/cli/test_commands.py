import json
import subprocess
import sys

import numpy as np
import pytest

import fakelowp
from fakelowp.backends.registry import register_backend, unregister_backend
from fakelowp.cli import COMMANDS
from tests.checking.cases import FLUSHING, Device, chain, cli, matmul, saved, stalling_sum


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_help_imports_nothing_heavy():
    code = "import runpy, atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    code += "runpy.run_module('fakelowp', run_name='__main__')"
    result = subprocess.run(
        [sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True
    )
    assert all(f"  {name} " in result.stdout for name in COMMANDS)
    assert not {"numpy", "onnx", "rich", "hypothesis", "llvmlite"} & set(result.stdout.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    result = cli(name, "--help")
    assert result.exit_code == 0
    assert "--json" in result.stdout


def test_run_writes_the_outputs(tmp_path):
    graph, feeds = chain()
    result = cli(
        "run", *saved(tmp_path, graph, feeds), "--backend", "reference:bf16", "--output", tmp_path / "out.npz"
    )
    assert result.exit_code == 0
    assert "5 on reference:bf16" in result.stdout
    assert fakelowp.compare(
        dict(np.load(tmp_path / "out.npz")), fakelowp.run(graph, feeds, "reference:bf16")
    ).ok


def test_check_draws_inputs_if_there_are_none(tmp_path):
    result = cli("check", saved(tmp_path, *chain())[0], "--seed", 3)
    assert result.exit_code == 0
    assert "Pass (emulator:nnpi against reference:nnpi, criterion exact)" in result.stdout
    assert "drawn with seed 3" in result.stdout


def test_check_then_replay_then_explain(tmp_path):
    result = cli(
        "check", *saved(tmp_path, *chain()), "--backend", FLUSHING, "--against", "reference", "--json"
    )
    found = strict(result.stdout)
    assert (result.exit_code, found["verdict"], found["first_node"]) == (1, "wrong answer", "shrink")
    replayed = cli("replay", found["dump"], "--json")
    assert (replayed.exit_code, strict(replayed.stdout)["reproduced"]) == (1, True)
    assert strict(cli("explain", found["dump"], "--json").stdout)["matches"] == ["subnormals=flush"]


def test_json_is_alone_and_strict_whatever_a_backend_prints(tmp_path):
    def chatter(outputs, graph):
        print("hello from the device")
        outputs["y"][0, 0] = np.nan

    register_backend("chatty", lambda: Device(tamper=chatter))
    try:
        arguments = "--backend", "chatty", "--against", "reference", "--criterion", "ulp:1", "--json"
        result = cli("check", *saved(tmp_path, *matmul()), *arguments)
    finally:
        unregister_backend("chatty")
    assert strict(result.stdout)["max_abs"] == "inf"
    assert "hello" in result.stderr


def test_an_inconclusive_check_exits_with_2(tmp_path):
    case = saved(tmp_path, *stalling_sum())
    result = cli("check", *case, "--backend", "emulator:fp16", "--criterion", "bound:fp16", "--json")
    assert (result.exit_code, strict(result.stdout)["verdict"]) == (2, "inconclusive")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--backend", "emulater"), "did you mean 'emulator'"),
        (("--backend", "emulator:npni"), "did you mean 'nnpi'"),
        (("--against", "reference:nnpi,roundng=up"), "did you mean 'rounding'"),
        (("--criterion", "ulps:2"), "did you mean 'ulp'"),
        (("--inputs", "absent.npz"), "absent.npz"),
        (("--library", "absent.so"), "absent.so"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, arguments, message):
    case = saved(tmp_path, *matmul())
    result = cli("check", *case, *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert message in strict(cli("check", *case, *arguments, "--json").stdout)["error"]


def test_a_misspelt_command_gets_a_suggestion():
    result = cli("replya")
    assert result.exit_code == 2
    assert "did you mean 'replay'" in result.stderr


def test_list_names_operators_profiles_and_backends():
    text, found = cli("list").stdout, strict(cli("list", "--json").stdout)
    for topic, name in (
        ("operators", "SpatialBN"),
        ("profiles", "h100"),
        ("knobs", "fma"),
        ("backends", "tvm"),
    ):
        assert name in text
        assert name in [row["name"] for row in found[topic]]
    assert "h100" not in cli("list", "backends").stdout


def test_a_sweeps_dump_is_shrunk_and_replays_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("sweep", "SpatialBN", "--backend", FLUSHING, "--against", "reference:nnpi", "--json")
    assert result.exit_code == 1
    dump = (tmp_path / strict(result.stdout)["failures"][0]["dump"]).rename(tmp_path / "moved")
    assert max(array.size for array in np.load(dump / "inputs.npz").values()) <= 4
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    replayed = cli("replay", "../moved")
    assert replayed.exit_code == 1
    assert "Reproduced, bit for bit" in replayed.stdout


def test_a_bad_option_value_is_a_json_error_too():
    result = cli("check", "model.onnx", "--seed", "soon", "--json")
    assert result.exit_code == 2
    assert "--seed" in strict(result.stdout)["error"]


@pytest.mark.parametrize(
    ("command", "option"), [("run", "--output"), ("scan", "--report"), ("fix", "--output")]
)
def test_a_command_does_not_write_over_its_inputs(tmp_path, command, option):
    model, _, inputs = saved(tmp_path, *matmul())
    before = inputs.read_bytes()
    result = cli(command, model, "--inputs", inputs, option, inputs)
    assert (result.exit_code, inputs.read_bytes()) == (2, before)
    assert f"choose another {option}" in result.output


@pytest.mark.parametrize("target", ["plan.toml", "known.toml", "night", "night/results.sqlite"])
def test_a_sweep_s_report_does_not_replace_what_it_keeps(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plan.toml").write_text('known = "known.toml"\n')
    result = cli("sweep", "Relu", "--plan", "plan.toml", "--accept", "--out", "night", "--junit", target)
    assert (result.exit_code, "choose another --junit" in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.toml"]


@pytest.mark.parametrize(
    "line",
    [
        "run absent.onnx --output",
        "scan absent.onnx --inputs absent.npz --report",
        "fix absent.onnx --inputs absent.npz --output",
        "probe absent --output",
        "sweep Relu --junit",
    ],
)
def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path, line):
    (tmp_path / "file").touch()
    result = cli(*line.split(), tmp_path / "file" / "deeper" / "result.toml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{tmp_path / 'file'} is not a writable folder" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fix . --inputs in.npz", "cannot read in.npz"),
        ("vectors Relu --out cases --profile=", "unknown profile ''"),
        ("scan model.onnx --inputs in.npz --profile tpu", "v100, wormhole"),
    ],
)
def test_a_slip_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*line.split())
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_an_internal_error_does_not_look_like_a_finding(monkeypatch):
    monkeypatch.setattr("fakelowp.backends.list_backends", lambda: 1 / 0)
    result = cli("list", "backends", "--json")
    assert result.exit_code == 3
    assert "internal error, not a finding: ZeroDivisionError" in strict(result.stdout)["error"]
    assert "in _backends" in result.stderr  # the traceback, for the report


def test_a_name_that_the_system_refuses_is_bad_input(tmp_path):
    result = cli("run", *saved(tmp_path, *matmul()), "--output", "long" * 100)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "too long" in result.stderr


def test_check_compares_gradients_for_drawn_or_given_output_gradients(tmp_path):
    np.save(tmp_path / "dy.npy", np.ones((3, 5), np.float32))
    for option in (["--gradients"], ["--output-gradients", tmp_path / "dy.npy"]):
        result = cli("check", *saved(tmp_path, *matmul()), *option)
        assert (result.exit_code, "a.grad" in result.stdout) == (0, True)
