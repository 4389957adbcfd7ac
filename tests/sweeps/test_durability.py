"""However a sweep is spread, killed or starved, it ends with the result of an undisturbed one."""

import json
import os
import re
import signal
import socket
import sqlite3
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from fakelowp.errors import Error
from fakelowp.sweeps import workers
from fakelowp.sweeps.store import Store
from tests.shared_material import require
from tests.sweeps.running import findings, invoke, started, sweep, tasks_done, wait_until

# Workers on a cluster have no such file.
CHIP = 'base = "fp16"\n[operators]\nRelu = { subnormals = "flush" }\n'
SWEEP = ("Relu", "Add", "Neg", "--backend", "reference:chip.toml", "--against", "reference:fp16")
COMMAND = (*SWEEP, "--examples", 160, "--seed", 3)


@pytest.fixture(autouse=True)
def chip(in_an_empty_folder):
    Path("chip.toml").write_text(CHIP)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("undisturbed"))
        Path("chip.toml").write_text(CHIP)
        report = sweep(*COMMAND, "--out", "out", status=1)
    assert (report["examples"], len(report["failures"])) == (480, 1)
    return findings(report)


def in_background(*arguments, **options):
    return started("fakelowp", "sweep", *COMMAND, "--out", "out", "--json", *arguments, **options)


def report_of(process):
    stdout, stderr = process.communicate(timeout=240)
    assert process.returncode == 1, stderr
    return json.loads(stdout)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_sweep_that_is_stopped_midway_resumes(undisturbed, stop, status):
    def as_from_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with in_background("--jobs", 2, preexec_fn=as_from_a_terminal) as process:
        wait_until(lambda: tasks_done("out") >= 3, process)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
        # The pipes close only when the workers have gone too.
        _, stderr = process.communicate(timeout=120)
    assert (process.returncode, len(children) >= 2) == (status, True)
    assert "Traceback" not in stderr
    assert "has not finished" in invoke("report", "out").stdout
    report = sweep(*COMMAND, "--out", "out", status=1)
    assert 0 < report["resumed"] < 480
    assert findings(report) == undisturbed


def test_an_interruption_at_any_commit_loses_nothing_and_counts_nothing_twice(monkeypatch):
    command = "Relu", *SWEEP[3:], "--examples", 60
    expected = findings(sweep(*command, "--out", "whole", status=1))
    add_cause, calls, failing_call = Store.add_cause, [], 0

    def add_then_stop(*arguments):
        add_cause(*arguments)
        calls.append(arguments)
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "add_cause", add_then_stop)
    sweep(*command, "--out", "counted", status=1)
    for failing_call in range(1, len(calls) + 1):
        calls.clear()
        assert invoke("sweep", *command, "--out", failing_call).exit_code == 130
        assert findings(sweep(*command, "--out", failing_call, status=1)) == expected
        assert len(list(Path(f"{failing_call}/dumps").iterdir())) == 1
    assert failing_call >= 5


def test_a_lost_local_worker_is_replaced(undisturbed):
    with in_background("--jobs", 2) as process:
        wait_until(lambda: tasks_done("out") >= 2, process)
        children = psutil.Process(process.pid).children()
        next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        assert findings(report_of(process)) == undisturbed


class Fatal:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_task_that_kills_every_worker_ends_the_sweep_with_advice(monkeypatch):
    monkeypatch.setattr(workers, "_ATTEMPTS", 2)
    with workers.start_workers(2, None, print) as pool, pytest.raises(Error, match="isolate=true"):
        list(workers.spread([Fatal()], pool))


def test_a_full_disk_is_reported_and_the_sweep_resumes(undisturbed):
    with in_background() as process:
        wait_until(lambda: tasks_done("out") >= 2, process)
        psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
        _, stderr = process.communicate(timeout=240)
    assert process.returncode == 2
    assert re.fullmatch(r"fakelowp: cannot .*; the same command resumes the sweep\n", stderr)
    report = sweep(*COMMAND, "--out", "out", status=1)
    assert report["resumed"] >= 50
    assert findings(report) == undisturbed


def test_three_sweeps_share_one_folder(undisturbed):
    with in_background() as first, in_background() as second, in_background("--seed", 4) as other:
        reports = sorted(
            map(report_of, (first, second, other)), key=lambda each: (each["seed"], each["night"])
        )
    assert sorted(report["night"] for report in reports) == [1, 2, 3]
    assert [report["examples"] for report in reports] == [480] * 3
    assert reports[0]["operators"] == reports[1]["operators"] == undisturbed["operators"]
    assert reports[1]["failures"][0]["status"] == "still failing"
    with closing(sqlite3.connect("out/results.sqlite")) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    [failure] = json.loads(invoke("report", "out", "--json").stdout)["failures"]
    assert Path(failure["dump"]).is_dir()


def test_a_dask_cluster_that_loses_a_worker_gives_the_same_result(undisturbed, tmp_path):
    require(find_spec("distributed"), "needs Dask")
    remote = tmp_path / "another machine"
    remote.mkdir()
    loopback = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with ExitStack() as stack:

        def dask(log, *arguments):
            stream = stack.enter_context((remote / log).open("w"))
            process = stack.enter_context(started("dask", *arguments, *loopback, cwd=remote, stderr=stream))
            return process, (remote / log).read_text

        scheduler, log = dask("scheduler.log", "scheduler", "--port", 0, "--scheduler-file", "address.json")
        wait_until(lambda: (remote / "address.json").exists() and "Scheduler at" in log(), scheduler)
        address = next(word for word in log().split() if word.startswith("tcp://127.0.0.1:"))
        options = "--nthreads", 1, "--no-nanny", "--local-directory", remote
        cluster = [dask(f"worker{number}.log", "worker", address, *options) for number in range(2)]
        wait_until(lambda: all("Registered to" in log() for _, log in cluster), scheduler)
        with in_background("--scheduler", address) as process:
            wait_until(lambda: tasks_done("out") >= 2, process)
            cluster[0][0].kill()
            assert tasks_done("out") < 21
            report = report_of(process)
    assert findings(report) == undisturbed
    assert invoke("replay", report["failures"][0]["dump"]).exit_code == 1


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    require(find_spec("distributed"), "needs Dask")
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        assert (
            f"cannot reach the Dask scheduler at {address}"
            in sweep(*COMMAND, "--scheduler", address, status=2)["error"]
        )
