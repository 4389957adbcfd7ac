import json
import math

import numpy as np
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.cli import main
from fakelowp.scanning.measures import relative_error
from tests.caffe2.nets import net
from tests.scanning.cases import CASES, causes, model_of, normal, with_constants


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_case_breaks_and_scan_names_its_one_cause(case):
    for engine in ("reference", "emulator"):
        np.testing.assert_array_equal(fakelowp.run(case.model, case.feeds, f"{engine}:fp16")["y"], case.half)
        np.testing.assert_allclose(
            fakelowp.run(case.model, case.feeds, f"{engine}:fp32")["y"], case.right, 1e-3
        )
    (finding,) = fakelowp.scan(case.model, case.feeds).harmful
    assert (finding.node, finding.step, finding.event) == (case.node, case.step, case.event)
    assert finding.magnitude == pytest.approx(case.magnitude)
    assert finding.effect == pytest.approx(relative_error(np.float32(case.half), np.float32(case.right)))
    assert not fakelowp.scan(case.model, case.feeds, "fp32").findings


NOISE = np.random.default_rng(0).standard_normal(64)
LAYER_NORM = "<float[1] g = {1}> { y = LayerNormalization(x, g) }"


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("{ y = ReduceSum(x) }", [2048, 1, -2048], ("y", "sum", "cancellation")),
        ("<float c = {1000}> { y = Sub(x, c) }", [1000.1, 1000.3], ("y", "sum", "cancellation")),
        (LAYER_NORM, 500 + NOISE[:4] / 2, ("y", "centred", "cancellation")),
        (LAYER_NORM, [1, -1] * 3000, ("y", "sum_of_squares", "stall")),
        ("{ y = Softmax(x) }", [0] * 4096, ("y", "sum", "stall")),
        ("{ y = ReduceSum(x) }", [1] * 70_000, ("y", "sum", "stall")),
        ("{ y = ReduceSum(x) }", [6e4, 6e4, -6e4], ("y", "partial sum", "overflow")),
        ("{ y = ReduceMean(x) }", [4e4, 4e4], ("y", "sum", "overflow")),
        ("{ y = MatMul(x, x) }", [1e-4] * 10_000, ("y", "product", "underflow")),
        ("{ a = Exp(x)  y = Log(a) }", [1, 2, -30], ("a", "result", "underflow")),
        ("{ y = Sin(x) }", [1000.2], ("y", "result", "rounding")),
        ("{ y = ArgMax(x) }", [1000, 1000.1], ("y", "result", "rounding")),
        ("{ a = Flatten(x)  y = Sqrt(a) }", [1e6], ("y", "input a", "overflow")),
        ("<float c = {1e-9}> { y = Div(x, c) }", [1e-5], ("y", "input c", "underflow")),
        (
            "<float[3] t = {1, 2, 1e6}> { i = Cast<to = 7>(x)  y = Gather(t, i) }",
            [2],
            ("y", "input t", "overflow"),
        ),
    ],
)
def test_other_kinds_of_fault(body, x, expected):
    (finding,) = fakelowp.scan(model_of(body), np.float32(x)).harmful
    assert (finding.node, finding.step, finding.event) == expected


def test_an_overflow_that_nothing_notices_is_harmless():
    result = fakelowp.scan(
        model_of("<float three = {3}> { cube = Pow(x, three)  y = Tanh(cube) }"), [50, 0.5]
    )
    assert [(each.node, each.event, each.harmful, each.effect < 1e-3) for each in result.findings] == [
        ("cube", "overflow", False, True)
    ]


def test_rows_of_a_table_that_are_never_read_do_not_count():
    model = model_of("<float[3] t = {1, 2, 1e6}> { y = Gather(t, x) }", "int64[N] x")
    assert not fakelowp.scan(model, [0, 1]).findings


def test_the_more_harmful_of_two_causes_comes_first():
    body = "{ slight = ReduceSum(x)  square = Mul(z, z)  y = Sqrt(square) }"
    model = model_of(body, "float[N] x, float[1] z", "slight, y")
    result = fakelowp.scan(model, {"x": np.ones(2200), "z": [300]})
    assert causes(result) == [("square", "overflow"), ("slight", "stall")]
    assert result.errors == {"slight": pytest.approx(152 / 2200), "y": math.inf}


def test_a_fault_behind_another_is_marked_and_comes_after_it():
    body = "<float k = {25}> { sum = ReduceSum(x)  big = Mul(sum, k)  y = Sqrt(big) }"
    first, second = fakelowp.scan(model_of(body), np.ones(3000)).harmful
    assert (first.node, first.hidden, second.node, second.hidden) == ("sum", False, "big", True)
    assert (first.inherited_error, second.inherited_error) == (0, pytest.approx(952 / 3000))


def test_rounding_that_adds_up_is_never_a_pass():
    chain = " ".join(f"a{i + 1} = Add(a{i}, step)" for i in range(80))
    model = model_of(f"<float step = {{0.0004}}> {{ a0 = Abs(x)  {chain}  y = Abs(a80) }}")
    result = fakelowp.scan(model, [1])
    (finding,) = result.harmful
    assert (finding.node, finding.event, finding.together) == ("", "rounding", 81)
    assert finding.effect == result.errors["y"]
    assert "spread" in result.headline and "spread over 81 nodes" in result.to_html()
    assert not fakelowp.scan(model, [1], tolerance=0.05).harmful


def test_a_nan_that_becomes_an_index_is_a_finding_not_an_error():
    body = "<float[2] t = {5, 6}> { s = Mul(x, x)  r = Div(s, s)  i = Cast<to = 7>(r)  y = Gather(t, i) }"
    result = fakelowp.scan(model_of(body), [300])
    assert causes(result) == [("s", "overflow")]
    assert "the model stops" in result.notes[0]


def test_several_samples_keep_the_worst_of_each():
    case = CASES["square"]
    result = fakelowp.scan(case.model, [{"x": NOISE[:4]}, case.feeds, {"x": NOISE[4:8]}])
    assert [finding.sample for finding in result.harmful] == [1]
    assert (result.samples, result.errors) == (3, {"y": 1})


@pytest.mark.parametrize(
    ("profile", "harmful"),
    [("fp16-acc32", []), ("h100", []), ("fp16,overflow=saturate", [("y", "overflow")])],
)
def test_the_profile_decides(profile, harmful):
    assert causes(fakelowp.scan(CASES["square"].model, CASES["square"].feeds, profile)) == harmful


def test_a_half_model_is_compared_with_fp32_and_a_mixed_one_keeps_its_types():
    half = model_of("{ s = Mul(x, x)  y = Sqrt(s) }", "float16[N] x")
    assert causes(fakelowp.scan(half, [300])) == [("s", "overflow")]
    body = "{{ w = Cast<to = 1>(x)  s = Mul(w, w)  r = {}(s)  y = Cast<to = 10>(r) }}"
    assert not fakelowp.scan(model_of(body.format("Sqrt"), "float16[N] x"), [300]).findings
    assert causes(fakelowp.scan(model_of(body.format("Neg"), "float16[N] x"), [300])) == [("y", "overflow")]


@pytest.mark.parametrize("profile", ["fp16", "nnpi", "glow", "bf16", "h100"])
def test_the_error_that_scan_reports_is_that_of_a_whole_run(profile):
    body = """<int64[2] n = {8, 8}, float[8] g = {1, 2, 3, 4, 5, 6, 7, 8}> { a = Reshape(x, n)
        b = Transpose(a)  c = MatMul(a, b)  d = Add(c, g)
        e = LayerNormalization(d, g, g)  y = Sigmoid(e) }"""
    model, x = model_of(body), np.float32(NOISE)
    got, want = (fakelowp.run(model, x, f"emulator:{each}")["y"] for each in (profile, "fp32"))
    assert fakelowp.scan(model, x, profile).errors["y"] == pytest.approx(relative_error(got, want), rel=0.01)


def test_a_model_in_which_nothing_could_be_narrow_is_not_a_pass():
    with pytest.raises(fakelowp.Error, match="float32 and float64"):
        fakelowp.scan(model_of("{ d = Cast<to = 11>(x)  s = Mul(d, d)  y = Cast<to = 1>(s) }"), [6e4])


def test_unsupported_operators_need_a_fallback(without_sinh):
    model = model_of("{ s = Mul(x, x)  a = Sqrt(s)  b = Asinh(a)  y = Sinh(b) }")
    with pytest.raises(fakelowp.Unsupported, match=r"Asinh \('b'\), Sinh \('y'\)"):
        fakelowp.scan(model, [300])
    result = fakelowp.scan(model, [300], fallback="onnxruntime")
    assert causes(result) == [("s", "overflow")]
    assert "Asinh" in result.notes[0]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = CASES["square"]
    model = case.model
    model.graph.node[0].name = "[bold]\x1b[2Jnorm"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.savez("bad.npz", **case.feeds)
    np.save("good.npy", NOISE[:4])

    def scan(*arguments):
        return CliRunner().invoke(main, ["scan", "m.onnx", "--inputs", "good.npy", *arguments])

    assert scan().exit_code == 0
    result = scan("--inputs", "bad.npz", "--report", "out/report.html")
    assert result.exit_code == 1
    assert "overflow at LayerNormalization '[bold]\\x1b[2Jnorm'" in result.stdout
    assert "square: reaches 90,000" in result.stdout
    assert "m.onnx breaks" in (tmp_path / "out/report.html").read_text()
    first = json.loads(scan("--inputs", "bad.npz", "--json", "--report", "r.html").stdout)["findings"][0]
    assert (first["event"], first["magnitude"], first["harmful"]) == ("overflow", 90_000, True)
    for bad in (["--tolerance", "nan"], ["--profile", "fp17"], ["--inputs", "absent.npz"]):
        assert scan(*bad).exit_code == 2


def test_a_caffe2_net_takes_samples_of_several_sizes_and_may_overwrite_its_input():
    samples = [{"X": np.float32(each)} for each in ([1, 2], [3, 4], [1, 2, 300])]
    (finding,) = fakelowp.scan(net("Sqr X -> X", outputs="X"), samples).harmful
    assert (finding.event, finding.sample) == ("overflow", 2)


@pytest.mark.parametrize(
    ("profile", "gain", "expected"),
    [
        ("h100", 1e-5, []),
        ("mi250", 1e-5, [("input a", "underflow")]),
        ("h100,activations=e4m3,weights=e4m3", 1000, [("input a", "overflow")]),
        ("h100,activations=e4m3,weights=e4m3", 1e-4, [("input a", "underflow")]),
        ("h100,activations=e4m3@tensor,weights=e4m3@tensor", 1000, []),
        ("b200,format=bf16,activations=nvfp4,weights=nvfp4", 1, [("operands", "rounding")]),
        ("fp32,weights=int4@32", 1, [("operands", "rounding")]),
    ],
)
def test_what_a_matrix_unit_does_to_its_operands(profile, gain, expected):
    model = with_constants(model_of("{ a = Neg(x)  y = MatMul(a, w) }"), w=normal(64, 16))
    result = fakelowp.scan(model, normal(64) * gain, profile, tolerance=0.07)
    assert [(each.step, each.event) for each in result.harmful] == expected
    got = fakelowp.run(model, normal(64) * gain, f"emulator:{profile}")["y"]
    assert result.error == pytest.approx(relative_error(got, -gain * normal(64) @ normal(64, 16)), rel=0.01)
