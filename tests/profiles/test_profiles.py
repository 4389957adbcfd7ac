import random
from contextlib import suppress

import pytest

from fakelowp import Error
from fakelowp.profiles import builtin_names, load_builtin, load_profile, parse_format, profile_from_toml
from tests.shared_material import ROOT

SAMPLE = ROOT / "tests" / "samples" / "profile-v1.toml"


@pytest.mark.parametrize("name", builtin_names())
def test_a_profile_survives_being_written(name):
    profile = load_profile(f"{name},rounding=up,block=4")
    assert profile_from_toml(profile.to_toml(), "copy") == profile


def test_the_sample_of_version_1_opens():
    profile = load_profile(SAMPLE)
    assert profile.rewrites == ("fuse_int8",)
    assert (profile.arithmetic("Conv").block, profile.arithmetic("ReduceSum").block) == (8, 0)
    assert profile.arithmetic("Softmax").for_steps.subnormals == "flush"
    assert profile.arithmetic("Gemm").overflow == "saturate"
    assert set(profile.arithmetic("Exp").table.values) == {3}
    assert profile.arithmetic("Erf").table == profile.arithmetic("Tanh").table


def test_a_knob_in_a_string_replaces_every_override():
    gemm = load_profile("nnpi").arithmetic("Gemm")
    assert (gemm.for_input().overflow, gemm.for_results.overflow) == ("saturate", "inf")
    for operator in ("Gemm", "MatMul"):
        forced = load_profile("nnpi,overflow=inf").arithmetic(operator)
        assert (forced.for_input().overflow, forced.for_results.overflow) == ("inf", "inf")


def test_a_knob_leaves_an_fp32_accumulator_alone():
    assert load_profile("nnpi,rounding=up").arithmetic("MatMul").for_sums.mode == "nearest_even"
    assert load_profile("h100,rounding=up").arithmetic("MatMul").for_sums.mode == "toward_zero"
    assert load_profile("h100,rounding=up,accumulator=fp16").arithmetic("MatMul").for_sums.mode == "up"


@pytest.mark.parametrize(
    ("name", "largest", "smallest"),
    [("half", 65504, 2**-24), ("E4M3", 448, 2**-9), ("float8_e4m3fnuz", 240, 2**-10), ("e3m4", 15.5, 2**-6)],
)
def test_formats(name, largest, smallest):
    assert (parse_format(name).largest, parse_format(name).smallest) == (largest, smallest)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "mon café, v2.TOML"
    text = (
        '# précis\r\nBase = "Float16"\r\nFORMAT = "Half"\r\nFMA = "True"\r\n[Operators.fc]\r\nBlock = 8\r\n'
    )
    path.write_bytes(text.encode(encoding))
    clean = profile_from_toml('base = "fp16"\nfma = true\n[operators.Gemm]\nblock = 8', "clean")
    assert load_profile(f"{path},lanes=2") == clean.with_knobs(lanes=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('subnormal = "flush"', "did you mean 'subnormals'"),
        ('rounding = "nearest"', "did you mean 'nearest_"),
        ("[operators.Gem]", "did you mean 'Gemm'"),
        ("block = -1", "whole number"),
        ("version = 3", "newer fakelowp"),
        ("[known]\nmesured = []", "did you mean 'measured'"),
        ("[known]\nmeasured = ['Rellu']", "did you mean 'Relu'"),
        ("[known]\nmeasured = 'Relu'", "must be a list"),
        ("[known]\nmeasured = ['FC']\nsimulated = ['Gemm']", "two grades"),
        ('base = "../other.toml"', "unknown profile"),
        ('[tables.fp16]\nExp = "zlib:AAAA"', "table"),
        ("format =", "not valid TOML"),
        ('base = "fp16,fma=true"', "name alone"),
        ("", "empty"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(Error, match=message):
        profile_from_toml(text, "mine.toml")


def test_data_cannot_name_a_file():
    with pytest.raises(Error, match="unknown profile"):
        load_builtin(str(SAMPLE))


def test_mutations_load_or_are_refused(tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "mutant.toml", []
    pieces = [b"[", b"]", b"=", b'"', b"\n", b"1e9", b"true", b"[1]", b"{}", b"\xff", b"-", b".", b""]
    for _ in range(1500):
        data = bytearray(SAMPLE.read_bytes())
        place = rng.randrange(len(data))
        data[place : place + rng.choice([0, 1, 6])] = rng.choice(pieces)
        path.write_bytes(data)
        with suppress(Error):
            outcomes.append(load_profile(path).arithmetic("MatMul"))
    assert 50 < len(outcomes) < 1400


def test_a_knob_called_self_is_merely_unknown():
    with pytest.raises(Error, match="unknown knob 'self'"):
        load_profile("fp16,self=1")
