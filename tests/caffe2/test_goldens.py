"""The bits that real Caffe2 and real Glow gave."""

import subprocess
import sys

import pytest

from fakelowp.frontends.caffe2.operators.fakes import FAKES, UNPUBLISHED
from tests.caffe2.goldens import SAMPLE, Golden, faults, load
from tests.shared_material import shared_path

ENGINES = ["reference", "emulator"]


def fake_cases(folder):
    return [case for case in load(folder / "fakelowp") if case.types & FAKES.keys()]


def test_the_sample_is_small_and_has_all_55_fake_operators():
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*")) < 10**6
    covered = {name for case in fake_cases(SAMPLE) for name in case.types & FAKES.keys()}
    assert covered == FAKES.keys() - UNPUBLISHED.keys()
    assert len(covered) == 55


@pytest.mark.parametrize("name", ["fakelowp", "glow", "glow-rules"])
def test_the_sample_has_every_operator_of_the_whole_set(name):
    def operators(folder):
        return {path.name.split("__")[0] for path in folder.glob("*.npz")}

    assert operators(SAMPLE / name) == operators(shared_path("goldens", name))


def test_sample_in_the_workspace():
    assert not faults(load(SAMPLE / "fakelowp"), Golden.in_the_workspace)


@pytest.mark.parametrize("engine", ENGINES)
def test_sample_as_models(engine):
    def run(case):
        is_fake = case.types & FAKES.keys()
        return case.as_a_model(engine if is_fake else f"{engine}:fp32,fma=false")

    assert not faults(load(SAMPLE / "fakelowp"), run)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("folder", "profile"),
    [("glow", "glow"), ("glow-rules", "glow"), ("glow/rev2020", "glow,batch_norm=lowered")],
)
def test_sample_of_glow(engine, folder, profile, monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", f"{engine}:{profile}")
    assert not faults(load(SAMPLE / folder), Golden.offloaded)


def test_another_rounding_fails_the_sample(monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", "reference:glow,rounding=toward_zero")
    assert len(faults(load(SAMPLE / "glow"), Golden.offloaded)) > 30


@pytest.mark.parametrize(
    ("folder", "options", "count"),
    [("fakelowp", [], 1124), ("fakelowp", ["--lowered"], 353), ("glow", [], 257), ("glow-rules", [], 18)],
)
def test_every_golden_through_the_caffe2_api(folder, options, count):
    command = [
        sys.executable,
        shared_path("tools/check_goldens.py"),
        shared_path("goldens", folder),
        *options,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"{count} passed, 0 failed\n", done.stderr


def test_every_fake_golden_on_the_emulator():
    assert not faults(fake_cases(shared_path("goldens")), lambda case: case.as_a_model("emulator"))


@pytest.mark.parametrize(
    ("folder", "backend"),
    [
        ("glow", "reference:glow"),
        ("glow-rules", "reference:glow"),
        *(("glow/rev2020", f"{each}:glow,batch_norm=lowered") for each in ENGINES),
    ],
)
def test_every_glow_golden_on_the_other_backends(folder, backend, monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", backend)
    assert not faults(load(shared_path("goldens", folder)), Golden.offloaded)
