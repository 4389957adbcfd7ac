"""A night is resumed only on the build that began it."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from operator import itemgetter
from pathlib import Path

import pytest

from fakelowp.backends.loading import Spec
from fakelowp.errors import Error
from fakelowp.sweeps import builds, tasks
from fakelowp.sweeps.pairs import Pair
from tests.sweeps.running import invoke, sweep

PLUG_IN = """
import os, numpy as np
class Dev:
    name, versions = "dev", {"dev": os.environ["BUILD"]}
    def supports(self, node, graph): return True
    def compile(self, graph):
        (node,) = graph.nodes
        is_first = os.environ["BUILD"] == "1"
        if is_first and node.op == "Relu": os.kill(os.getpid(), 9)  # once Abs has passed
        kernel = (lambda x: np.maximum(x, 0)) if node.op == "Relu" else np.abs if is_first else np.negative
        return lambda feeds: {node.outputs[0]: np.asarray(kernel(feeds[node.inputs[0]]))}
"""


def install_plug_in(version=1):
    Path("dev-1.dist-info").mkdir(exist_ok=True)
    Path("dev-1.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: dev\nVersion: {version}\n")
    Path("dev-1.dist-info/entry_points.txt").write_text("[fakelowp.backends]\ndev = dev:Dev\n")
    Path("dev").mkdir(exist_ok=True)
    Path("dev/__init__.py").write_text(PLUG_IN)


def test_a_night_does_not_resume_over_another_build():
    install_plug_in()
    arguments = ["sweep", "Abs", "Relu", "--backend", "dev,isolate=false", "--examples", "3", "--out", "out"]
    first, second = (
        subprocess.run(
            [sys.executable, "-m", "fakelowp", *arguments],
            env=os.environ | {"BUILD": build},
            capture_output=True,
        )
        for build in "12"
    )
    assert (first.returncode, second.returncode) == (-9, 1)
    assert b"night 1 is not resumed, since dev,isolate=false changed" in second.stderr


@pytest.fixture
def night(device):
    def run(build, wrong=(), stops_at=""):
        def fault(graph, outputs):
            if graph.nodes[0].op == stops_at:
                raise KeyboardInterrupt
            return {name: y[None] if graph.nodes[0].op in wrong else y for name, y in outputs.items()}

        device.versions, device.fault = {"driver": build}, fault
        result = invoke("sweep", "Abs", "Relu", *device.arguments, "--examples", 2, "--out", "out", "--json")
        return json.loads(result.stdout)

    return run


def test_only_the_same_build_resumes_and_a_new_one_still_gets_the_next_seed(night):
    place = itemgetter("night", "seed", "resumed")
    night("1", stops_at="Relu")
    assert place(night("1")) == (1, 0, 2)
    night("2", stops_at="Relu")
    assert place(night("3")) == (3, 1, 0)
    with closing(sqlite3.connect("out/results.sqlite")) as store:
        assert store.execute("SELECT * FROM done").fetchall() == []


def test_what_an_abandoned_night_found_is_replayed_on_the_new_build(night):
    night("1", wrong=["Abs"], stops_at="Relu")
    report = night("2")
    assert ([each["op"] for each in report["fixed"]], report["failures"]) == (["Abs"], [])


def test_a_plug_in_that_gives_no_versions_is_known_by_its_package(monkeypatch):
    def build():
        return tuple(builds._code_of(Spec.parse("dev")))

    install_plug_in()
    monkeypatch.syspath_prepend(Path.cwd())
    first = build()
    install_plug_in()
    Path("dev/run.log").write_text("no part of the build")
    assert build() == first
    install_plug_in(version=2)
    second = build()
    Path("dev/libdev.so.1").write_text("rebuilt")
    assert len({first, second, build()}) == 3


@pytest.mark.parametrize(
    "backend", ["onnxifi", "onnxifi,library=lib/chip.so", "onnxifi,library=chip.so", "x,driver=lib/chip.so"]
)
def test_a_rebuilt_shared_object_is_another_build(backend, monkeypatch):
    monkeypatch.setenv("OSS_ONNXIFI_LIB", "lib/chip.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", "lib")
    Path("lib").mkdir()
    found = []
    for content in "aab":
        Path("lib/chip.so").write_text(content)
        found.append(builds._code_of(Spec.parse(backend)))
    assert found[0] == found[1] != found[2]


def test_a_worker_with_another_library_is_refused():
    (library := Path("ops.py")).write_text("# one")
    setup = tasks.Setup(Pair("reference"), (library,), builds.shared_code([library]))
    library.write_text("# two")
    with pytest.raises(Error, match=r"another build of the library ops\.py"):
        tasks._prepare(setup)


def test_another_fakelowp_does_not_resume(night, monkeypatch):
    night("1", stops_at="Relu")
    monkeypatch.setattr(builds, "_own_build", lambda: "1.0.0 edited")
    assert night("1")["resumed"] == 0


def test_a_changed_profile_does_not_resume(monkeypatch):
    command = "Relu", "--backend", "reference:chip.toml", "--against", "reference:fp16", "--examples", 2
    Path("chip.toml").write_text('base = "fp16"')
    with monkeypatch.context() as patch:
        patch.setattr("fakelowp.sweeps.night.NightRun.conclude", lambda *_: sys.exit(9))
        assert invoke("sweep", *command, "--out", "out").exit_code == 9
    Path("chip.toml").write_text('base = "fp16"\nfma = true')
    assert sweep(*command, "--out", "out", status=0)["resumed"] == 0
