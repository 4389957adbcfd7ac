from pathlib import Path

import pytest

from fakelowp.errors import Error
from fakelowp.sweeps.known import read_known
from fakelowp.sweeps.plan import make_plan
from tests.shared_material import ROOT
from tests.sweeps.damage import damaged_copies

SAMPLE = ROOT / "tests/samples/sweep-v1"


def plan_of(text, encoding="utf-8", **given):
    Path("plan.toml").write_bytes(text.encode(encoding))
    return make_plan(Path("plan.toml"), **given)


def cells(plan):
    return {(cell.name, cell.operator): cell.examples for cell in plan.cells}


def test_the_sample_of_version_1_opens_with_paths_relative_to_it():
    plan = make_plan(SAMPLE / "plan.toml")
    assert cells(plan) == {
        ("reference:chip.toml vs reference:fp16", "Mul"): 30,
        ("reference:chip.toml vs reference:fp16", "Relu"): 30,
        ("emulator:nnpi vs reference:nnpi (ulp:1)", "Add"): 5,
        ("emulator:glow vs reference:glow (ulp:1)", "Add"): 5,
    }
    assert (plan.seed, plan.seconds, plan.max_disk) == (7, 5400, 50_000_000)
    assert [entry.operator for entry in read_known(plan.known)] == ["Mul"]


def test_the_example_plan_is_valid():
    assert len(make_plan(ROOT / "examples/nightly/plan.toml").cells) > 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_plan_means_the_same_however_it_was_saved(encoding):
    clean = plan_of('operators = ["Add"]\nprofiles = ["fp16"]\nmax_disk = "1MB"\ntime = "90s"\n')
    lines = (
        "Version = 1",
        'Operators = "add"',
        'PROFILES = ["Half"]',
        'Max-Disk = "1 mb"',
        'time = "1.5 Minutes"',
    )
    saved = plan_of("\r\n".join(lines), encoding)
    assert (cells(saved), saved.key, saved.max_disk) == (cells(clean), clean.key, clean.max_disk)


def test_the_command_line_wins_over_the_plan():
    plan = plan_of(
        'examples = 9\n[[sweep]]\noperators = ["Add"]\nexamples = 7', examples=3, operators=("Sub",)
    )
    assert cells(plan) == {("emulator:nnpi vs reference:nnpi", "Sub"): 3}


def test_patterns_choose_and_exclude_operators():
    plan = plan_of('operators = ["fp16fc*"]\nexclude = ["*NNPI"]')
    assert [cell.operator for cell in plan.cells] == ["Fp16FCAcc16", "Fp16FCAcc32"]


def test_only_what_changes_the_examples_stops_a_resumption():
    def key(profile='base = "fp16"', **given):
        Path("chip.toml").write_text(profile)
        return make_plan(**{"backends": "chip.toml", "operators": ("Add", "Sub"), **given}).key

    assert key() == key(operators=("sub", "Add")) == key(max_disk="1MB", known="known.toml")
    changed = key('base = "nnpi"'), key(seed=1), key(examples=5), key(criterion="ulp:1"), key(dtype="fp16")
    assert len({key(), *changed}) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("version = 2\nnovelty = 1", "newer fakelowp"),
        ("exmaples = 3", "did you mean 'examples'"),
        ('backend = "tvm"', "did you mean 'backends'"),
        ("examples = 3\nExamples = 4", "set twice"),
        ("examples = true", "whole number"),
        ("examples = 1e30", "whole number"),
        ("operators = []", "one or more"),
        ('operators = ["Addd"]', "in plan.toml; did you mean 'Add'"),
        ('operators = ["Add"]\nexclude = ["*"]', "no example"),
        ('profiles = ["nppi"]', "did you mean 'nnpi'"),
        ('backends = ["emulator:fp16"]\nprofiles = ["glow"]', "profiles"),
        ('time = "5ms"', "such as 90s"),
        ("time = 0", "above zero"),
        ("[sweep]\nexamples = 3", "double brackets"),
        ("[[sweep]]\nseed = 3", "unknown key 'seed'"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(text, message):
    with pytest.raises(Error, match=message):
        plan_of(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "newer fakelowp"),
        ('[[failure]]\noperater = "Add"', "did you mean 'operator'"),
        ('[[failure]]\nreason = "later"', "would hide everything"),
    ],
)
def test_a_bad_file_of_known_failures_is_refused(text, message):
    Path("known.toml").write_text(text)
    with pytest.raises(Error, match=message):
        read_known(Path("known.toml"))


@pytest.mark.parametrize(("name", "read"), [("plan.toml", make_plan), ("known.toml", read_known)])
def test_damage_gives_a_result_or_an_error(name, read):
    Path("chip.toml").write_bytes((SAMPLE / "chip.toml").read_bytes())
    outcomes = set()
    for data in damaged_copies((SAMPLE / name).read_bytes(), 200):
        Path(name).write_bytes(data)
        try:
            read(Path(name))
            outcomes.add("read")
        except Error:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
