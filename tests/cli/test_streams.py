"""Output that is lost is neither a pass nor a finding."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fakelowp.cli import COMMANDS, main
from fakelowp.graph.model import single_node
from tests.checking.cases import saved

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
SWEEP = "sweep Relu --examples 1 --backend reference --against reference"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feeds = {"x": np.ones(4, np.float32)}
    saved(tmp_path, single_node("Relu", feeds), feeds)


@pytest.mark.parametrize(
    "line",
    [
        "--version",
        *(f"{name} --help" for name in COMMANDS),
        "list",
        "check model.onnx",
        "run model.onnx --inputs inputs.npz --output out.npz",
        "scan model.onnx --inputs inputs.npz",
        f"{SWEEP} --junit junit.xml",
    ],
)
def test_a_full_standard_output_is_no_mismatch(line, capsys, monkeypatch):
    with open("/dev/full", "w") as full, pytest.raises(SystemExit) as ended, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        main(line.split())
    assert ended.value.code == 2
    assert capsys.readouterr().err.endswith("cannot write to standard output: No space left on device\n")
    assert Path("junit.xml").exists() == ("--junit" in line)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check model.onnx --json >/dev/full", 2),
        ("--help >/dev/full 2>&1", 2),
        ("list --json >&-", 2),
        ("run absent.onnx --output out.npz 2>/dev/full", 2),
        ("--help 2>&-", 0),
    ],
)
def test_the_process_ends_with_that_status(line, status):
    done = subprocess.run(["sh", "-c", f'"$0" -m fakelowp {line}', sys.executable], capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n") <= 1) == (status, True)


def test_a_pipe_that_nobody_reads_ends_a_command_quietly():
    unread, written = os.pipe()
    os.close(unread)
    with open(written, "w") as pipe:
        done = subprocess.run([sys.executable, "-m", "fakelowp", "list"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"")
