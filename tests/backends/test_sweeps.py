"""Sweeps of real backends, from the command line."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fakelowp.dumps import read_dump
from tests.backends.real import real_backend, sweep
from tests.checking.cases import cli
from tests.shared_material import ROOT


def test_tvm_multiplies_in_strict_half():
    real_backend("tvm")
    status, result = sweep("MatMul --backend tvm --against reference:fp16 --criterion exact --examples 12")
    assert (status, result["failures"]) == (0, [])
    assert result["verdicts"]["pass"] >= 9


def test_onnxruntime_multiplies_within_the_bound():
    real_backend("onnxruntime")
    status, result = sweep("MatMul --backend onnxruntime --against exact --examples 50")
    assert (status, result["failures"]) == (0, [])
    assert result["verdicts"]["pass"] >= 20


def test_tvm_is_found_to_pool_in_half_precision():
    real_backend("tvm")
    status, result = sweep("GlobalAveragePool --backend tvm --against exact --examples 6")
    assert status == 1
    assert any("accumulator=fp16" in failure["explanation"] for failure in result["failures"])
    assert (
        min(x.size for each in result["failures"] for x in read_dump(Path(each["dump"])).feeds.values()) <= 8
    )
    status, result = sweep(
        "GlobalAveragePool --backend tvm --against exact --criterion bound:fp16 --examples 6"
    )
    assert (status, result["failures"]) == (0, [])


@pytest.mark.parametrize("name", ["iree", "torch", "caffe2", "mxnet"])
def test_other_backends_are_swept(name):
    real_backend(name)
    status, result = sweep(f"Gemm --backend {name} --examples {2 if name == 'iree' else 12}")
    assert status == 0
    assert all(row["verdicts"]["pass"] for row in result["operators"])


def test_a_sweep_goes_on_past_crashes_and_hangs(faulty_plug_in):
    status, result = sweep("Neg Cos Sin Exp Relu --backend faulty,timeout=1.5 --examples 1")
    assert status == 1
    assert {row["op"]: list(row["verdicts"]) for row in result["operators"]} == {
        "Neg": ["crashed"],
        "Cos": ["failed to compile"],
        "Sin": ["unsupported"],
        "Exp": ["hung"],
        "Relu": ["pass"],
    }
    dumps = {failure["op"]: read_dump(Path(failure["dump"])) for failure in result["failures"]}
    assert "Segmentation fault" in dumps["Neg"].stderr
    assert "running Exp" in dumps["Exp"].stderr


def test_a_plug_ins_failure_shows_its_case_and_a_command_that_replays_it(faulty_plug_in):
    lines = cli("sweep", "Ceil", "--backend", "faulty", "--examples", 1).stdout.splitlines()
    assert "  Case: ceil = Ceil(x)" in lines
    assert any(line.startswith("    x: float16[1] = ") for line in lines)
    [command] = [shlex.split(line) for line in lines if line.startswith("  fakelowp replay")]
    replayed = cli(*command[1:])
    assert (replayed.exit_code, "Reproduced" in replayed.stdout) == (1, True)
    assert shlex.join(command) in Path(command[2], "summary.txt").read_text()


def test_the_table_is_generated(tmp_path):
    real_backend("onnxruntime")
    options = "Relu Logit --backend onnxruntime --examples 3 --keep ."
    command = [sys.executable, ROOT / "scripts/backend-table", *options.split()]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "| Logit | 3 unsupported |\n| Relu | 3 pass |" in printed
    assert json.loads((tmp_path / "onnxruntime-3-0.json").read_text())["examples"] == 6
