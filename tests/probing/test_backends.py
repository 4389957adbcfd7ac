"""Probing backends whose arithmetic is known, through `supports` and `compile` alone."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.cli import main
from fakelowp.errors import CompileFailure
from fakelowp.probing import investigate
from fakelowp.profiles import load_profile, profile_from_toml


class Sealed:
    """Hides a backend's name and profile. `spoil` maps operators to what happens to their results."""

    name = "sealed"

    def __init__(self, text, only=None, **spoil):
        inner = load_backend(text)
        self.supports = lambda node, graph: inner.supports(node, graph) and (not only or node.op in only)

        def compile(graph):
            program, change = inner.compile(graph), spoil.get(graph.nodes[0].op, lambda y: y)
            return lambda feeds: {name: change(y) for name, y in program(feeds).items()}

        self.compile = compile


def test_nnpi_is_recovered_with_its_recipes_and_tables():
    operators = ("MatMul", "Gemm", "BatchNormalization", "LayerNormalization", "Sigmoid", "Swish", "Exp")
    report, nnpi = investigate(Sealed("emulator:nnpi"), operators=operators), load_profile("nnpi")
    assert not report.missed
    found = profile_from_toml(report.to_toml(), "found")
    assert found == report.profile
    assert found.arithmetic("Gemm").bias == "first"
    assert (found.arithmetic("Gemm").for_input().overflow, found.arithmetic("Gemm").overflow) == (
        "saturate",
        "inf",
    )
    assert found.arithmetic("BatchNormalization").batch_norm == "fused"
    assert found.arithmetic("LayerNormalization").layer_norm == "nnpi"
    assert {operator for _, operator in found.tables} == {"Sigmoid", "Swish"}
    tables = [each.arithmetic("Sigmoid").table.values for each in (found, nnpi)]
    is_number = ~np.isnan(np.arange(2**16, dtype=np.uint16).view(np.float16))
    assert np.array_equal(*(table[is_number] for table in tables), equal_nan=True)


def test_glow_is_recovered_with_its_convolution():
    report = investigate(Sealed("emulator:glow"), operators=("MatMul", "Gemm", "Conv", "MaxPool", "Softmax"))
    assert not report.missed
    assert report.knobs("Conv") == {"conv_order": "channels_last", "padding": "skip"}
    assert report.knobs("Gemm") == {"fma": True}
    assert report.knobs("MaxPool") == {"maximum": "glow"}
    assert report.knobs("Softmax") == {"softmax": "glow"}


def test_reductions_have_their_own_accumulator_and_order(tmp_path):
    (tmp_path / "chip.toml").write_text(
        'base = "bf16"\n[operators]\nReduceSum = { accumulator = "bf16", block = 24, lanes = 3 }\n'
        'ReduceMean = { accumulator = "bf16", block = 24, lanes = 3, steps = "narrow" }\n'
        'MatMul = { constant_overflow = "saturate" }\n'
    )
    chip = Sealed(f"emulator:{tmp_path / 'chip.toml'}")
    report = investigate(chip, operators=("MatMul", "ReduceSum", "ReduceMean", "AveragePool"))
    assert not report.missed
    assert report.learnt.operators == load_profile(tmp_path / "chip.toml").operators


def test_misses_refusals_and_failures_are_told_apart():
    def fail(y):
        raise CompileFailure("no\x00 room\n[operators]")

    chip = Sealed("emulator:fp16", ("MatMul", "Softmax", "Add"), Softmax=lambda y: y * y, Add=fail)
    report = investigate(chip, operators=("MatMul", "Softmax", "Add", "Mul"))
    statuses = {name: trial.status for name, trial in report.trials.items()}
    assert statuses == {"MatMul": "exact", "Softmax": "not modelled", "Add": "not run", "Mul": "not run"}
    assert {"Add", "Mul", "Conv"} < set(report.not_probed)
    assert "Softmax: NOT MODELLED" in report.to_toml()
    assert profile_from_toml(report.to_toml(), "found") == report.profile


def test_a_backend_without_matmul_is_refused():
    with pytest.raises(fakelowp.Error, match="starts from MatMul"):
        fakelowp.probe(Sealed("emulator:fp16", ("Add",)))


def test_the_command_writes_a_profile_and_prints_its_rates(tmp_path, monkeypatch):
    monkeypatch.setattr("fakelowp.probing.api.load_backend", lambda text: Sealed(text, ("MatMul", "Tanh")))
    path = tmp_path / "chip.toml"
    result = CliRunner().invoke(main, ["probe", "emulator:h100", "--output", str(path), "--json"])
    assert result.exit_code == 0, result.output
    printed = json.loads(result.stdout)
    rates = {row["op"]: row["match_rate"] for row in printed["operators"] if row["results"]}
    assert rates == {"MatMul": 1, "Tanh": 1}
    assert printed["operators"][0]["sizes"]
    assert load_profile(path).arithmetic("MatMul").alignment_bits == 25
    text = CliRunner().invoke(main, ["probe", "emulator:h100"]).stdout
    assert "alignment_bits=25" in text
    assert "Exact in 2 of 2 tests" in text


@pytest.mark.parametrize("arguments", [["nonesuch"], ["emulator:fp16", "--output", "profile.txt"]])
def test_the_command_refuses_bad_input(arguments):
    result = CliRunner().invoke(main, ["probe", *arguments])
    assert result.exit_code == 2
    assert result.stderr.startswith("fakelowp: ")
