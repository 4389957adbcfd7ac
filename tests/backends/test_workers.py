import gc
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.backends.workers import channel
from fakelowp.backends.workers.isolated import Isolated
from fakelowp.errors import BackendFailure, CompileFailure, Crash, Hang, Unsupported
from fakelowp.graph.model import single_node
from fakelowp.strategies import case_at
from tests.shared_material import ROOT

FEEDS = {"x": np.float16([-1, 2])}


def run(backend, op):
    return backend.compile(single_node(op, FEEDS))(FEEDS)["y"].tolist()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_messages_survive_the_channel():
    arrays = [
        np.float16([[1, np.nan], [-0.0, 3]]).T,
        np.array(1.5, ml_dtypes.bfloat16),
        np.zeros((0, 3), bool),
        np.arange(6, dtype=">i4")[::2],
    ]
    plain = {"array": (1, None, "é"), "map": {"bytes": b"\0\xff"}, "limit": -np.inf, "alpha": np.float32(2)}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel.send(ours, [plain, arrays])
        got_plain, got_arrays = channel.receive(theirs)
    assert got_plain == plain
    assert type(got_plain["alpha"]) is np.float32
    for got, sent in zip(got_arrays, arrays, strict=True):
        assert (got.dtype.name, got.shape) == (sent.dtype.name, sent.shape)
        assert got.tobytes() == sent.astype(got.dtype).tobytes()


def test_an_isolated_backend_gives_the_same_bits_from_several_threads():
    isolated, plain = load_backend("reference:bf16,isolate=true"), load_backend("reference:bf16")
    assert isolated.abilities.profile.name == "bf16"
    assert not hasattr(isolated, "gradients")

    def bits(backend, case):
        return {name: array.tobytes() for name, array in backend.compile(case.graph)(case.feeds).items()}

    cases = [case_at(op, 1, i) for op in ("Conv", "Resize", "Int8FC", "Graph") for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda case: bits(isolated, case), cases)) == [bits(plain, c) for c in cases]


def test_a_model_from_a_file_reaches_the_worker(faulty_plug_in, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(single_node("Relu", FEEDS).to_onnx().SerializeToString())
    assert fakelowp.run(path, FEEDS, "faulty")["y"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("op", "message"), [("Neg", "killed by SIGSEGV"), ("Abs", "killed by SIGABRT"), ("Floor", "status 3")]
)
def test_a_crash_is_reported_and_old_programs_still_run(faulty_plug_in, op, message):
    backend = load_backend("faulty")
    relu = backend.compile(single_node("Relu", FEEDS))
    relu(FEEDS)
    with pytest.raises(Crash, match=message) as caught:
        run(backend, op)
    assert f"running {op}" in caught.value.stderr
    assert "running Relu" not in caught.value.stderr
    assert relu(FEEDS)["y"].tolist() == [0, 2]


def test_a_hang_ends_the_worker_and_what_it_started(faulty_plug_in):
    backend = load_backend("faulty,timeout=2")
    with pytest.raises(Hang, match="in 2 s") as caught:
        run(backend, "Exp")
    assert "in _hang" in caught.value.stderr
    pids = re.search(r"pids (\d+) (\d+)", caught.value.stderr).groups()
    wait_until(lambda: all(map(is_gone, pids)))
    assert run(backend, "Relu") == [0, 2]


def test_failures_keep_their_kind_and_spare_the_worker(faulty_plug_in, capfd):
    backend = Isolated("faulty", "faulty", 60)
    for op, kind, message in [
        ("Sin", Unsupported, "no sines"),
        ("Cos", CompileFailure, "out of registers"),
        ("Log", BackendFailure, "ZeroDivisionError"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            run(backend, op)
        assert type(caught.value) is kind
    assert "Traceback" in caught.value.stderr
    assert not is_gone(backend.abilities.versions["pid"])
    assert capfd.readouterr() == ("", "")


def test_a_worker_that_is_killed_between_calls_is_replaced(faulty_plug_in):
    backend = Isolated("faulty", "faulty", 60)
    pid = int(backend.abilities.versions["pid"])
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert run(backend, "Relu") == [0, 2]


def test_an_idle_worker_drops_a_program_as_soon_as_we_do(faulty_plug_in, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTY_PROGRAM", str(sign := tmp_path / "alive"))
    backend = Isolated("tidy", "tidy", 60)
    program = backend.compile(single_node("Relu", FEEDS))
    assert sign.exists()
    del program
    assert not sign.exists()


def test_a_worker_ends_with_its_backend(faulty_plug_in):
    backend = Isolated("faulty", "faulty", 60)
    pid = backend.abilities.versions["pid"]
    del backend
    gc.collect()
    assert is_gone(pid)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_worker(faulty_plug_in):
    backend = Isolated("faulty", "faulty", 60)
    if not (child := os.fork()):
        try:
            run(backend, "Abs")
        except Crash:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert not is_gone(backend.abilities.versions["pid"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a hung worker whose parent is killed")
def test_killing_the_parent_leaves_no_orphans(faulty_plug_in, tmp_path):
    pids = tmp_path / "pids"
    code = "from tests.backends.test_workers import *; run(load_backend('faulty'), 'Exp')"
    environment = os.environ | {"PYTHONPATH": f"{faulty_plug_in}:{ROOT}", "FAULTY_PIDS": str(pids)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as parent:
        try:
            wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        finally:
            parent.kill()
    wait_until(lambda: all(map(is_gone, pids.read_text().split())))


def test_a_log_holds_only_what_its_request_printed(faulty_plug_in):
    backend = load_backend("faulty,timeout=61")
    run(backend, "Relu")
    with pytest.raises(BackendFailure) as caught:
        run(backend, "Log")
    assert caught.value.stderr.startswith("running Log\n")


ON_WINDOWS = """
import importlib, os, pkgutil, signal, sys
import numpy, onnx, llvmlite.binding, click, subprocess, tempfile, uuid, random, logging
import concurrent.futures.process
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
del os.register_at_fork, os.fork, os.killpg, signal.SIGKILL, signal.SIGUSR1
sys.platform = "win32"
from fakelowp.cli import main
import fakelowp.backends.legacy, fakelowp.backends.workers.host, fakelowp.sweeps.running
main(["sweep", "Relu", "--backend", "onnxifi"])
"""


def test_windows_gets_a_plain_refusal():
    done = subprocess.run([sys.executable, "-c", ON_WINDOWS], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "needs Linux or macOS; isolate=false runs it" in done.stderr
