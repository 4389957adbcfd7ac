"""A profile says how each operator is known, and results pass that on."""

import numpy as np
import pytest
from onnx.parser import parse_model

import fakelowp
from fakelowp.profiles import load_profile, profile_from_toml
from tests.shared_material import ROOT

MODEL = parse_model("""
    <ir_version: 9, opset_import: ["" : 20]>
    g (float[2, 2] x) => (float[2, 2] y, int64[2] n) {
        p = MatMul(x, x)
        y = Erf(p)
        s = Shape(x)
        n = Add(s, s)
    }""")
FEEDS = {"x": np.float32([[0.1, 0.2], [0.3, 0.4]])}


def test_what_a_file_does_not_list_is_assumed_whatever_its_base():
    profile = load_profile(ROOT / "tests/samples/profile-v2.toml")
    for each in (profile, profile_from_toml(profile.with_knobs(lanes=2).to_toml(), "copy")):
        assert (each.graded("measured"), each.graded("simulated")) == (["Gemm", "Relu"], ["Conv"])
        assert each.grade("Softmax") == each.grade("MatMul") == "assumed"
    assert not load_profile(ROOT / "tests/samples/profile-v1.toml").known


def test_results_name_the_assumed_operators_that_computed_on_floats():
    assert fakelowp.run(MODEL, FEEDS, "emulator:h100").assumed == ("Erf",)
    assert fakelowp.run(MODEL, FEEDS, "exact").assumed == ()
    result = fakelowp.check(MODEL, FEEDS, "emulator:h100")
    assert result.to_json()["assumed"] == ("Erf",)
    assert result.report().count("neither measured nor simulated: Erf.") == 1


def test_a_failure_names_them_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fakelowp.Mismatch, match="profile bf16, and neither measured nor simulated: MatMul"):
        fakelowp.check(MODEL, FEEDS, "reference:h100", "reference:bf16")


def test_a_probe_counts_what_it_matched_as_measured(tmp_path):
    fakelowp.probe(lambda a, b: fakelowp.matmul(a, b, profile="fp16"), output=tmp_path / "chip.toml")
    assert load_profile(tmp_path / "chip.toml").known == {"MatMul": "measured"}
