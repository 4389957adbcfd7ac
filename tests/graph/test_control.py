"""If, Loop and Scan: from ONNX and back to it, on both engines, through workers and dumps."""

import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.backends.builtin import Emulator
from fakelowp.operators.control import records
from fakelowp.profiles import load_profile
from tests.backends.real import real_backend
from tests.checking.cases import cli

f32 = np.float32


def model(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')


class Skewed(Emulator):
    def __init__(self):
        super().__init__(load_profile("fp32"))

    def compile(self, graph):
        run = super().compile(graph)
        return lambda feeds: {name: y * f32(1.05) if name == "rows" else y for name, y in run(feeds).items()}


# An If in a Loop, which reads a tensor from two levels up, with operators in an old form.
NESTED = """(float[2,3] x, int64 n) => (float[2,3] y, float[N,2] rows) {
    w = Tanh(x)
    go = Constant<value = bool {1}>()
    y, rows = Loop(n, go, x) <body = trip
            (int64 i, bool c, float[2,3] v) => (bool d, float[2,3] u, float[2] row) {
        two = Constant<value = int64 {2}>()
        early = Less(i, two)
        u = If(early) <then_branch = a () => (float[2,3] p) { p = Mul(v, w) },
                       else_branch = b () => (float[2,3] q) { q = Add(v, x) }>
        row = ReduceMean<axes = [1], keepdims = 0>(u)
        top = ReduceMax<keepdims = 0>(u)
        nine = Constant<value = float {9}>()
        d = Less(top, nine)
    }>
}"""
SCAN = """(float[2,3] x, int64 n) => (float[2] y, float[2,3] rows) {
    start = ReduceMax<axes = [1], keepdims = 0>(x)
    y, rows = Scan(start, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], scan_output_directions = [1],
        body = trip (float[2] v, float[2] column) => (float[2] u, float[2] row) {
            u = Add(v, column)  row = Mul(u, start)
        }>
}"""
X = f32([[0.3, -1.1, 2.2], [1.7, 0.9, -0.4]])


@pytest.mark.parametrize("text", [NESTED, SCAN])
def test_they_give_what_onnx_runtime_gives(text):
    runtime = pytest.importorskip("onnxruntime").InferenceSession(model(text).SerializeToString())
    ours = [fakelowp.compile(model(text), f"{engine}:fp32") for engine in ("reference", "emulator")]
    worker = fakelowp.compile(model(text), real_backend("onnxruntime"))
    for trips in (3, 3, 3, 1, 0, 50):  # the third run is a replay
        feeds = {"x": X * f32(1 + trips / 100), "n": np.array(trips)}
        for compiled in (*ours, worker):
            for got, want in zip(compiled(feeds).values(), runtime.run(None, feeds), strict=True):
                np.testing.assert_allclose(got.ravel(), want.ravel(), 1e-5, strict=True)
                assert got.shape == want.shape or not trips


@pytest.mark.parametrize("text", [NESTED, SCAN])
def test_they_are_judged_and_a_failure_can_be_replayed(text, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path))
    feeds = {"x": X, "n": np.array(4)}
    assert fakelowp.check(model(text), feeds, "emulator:fp16", "reference:fp16").ok
    assert fakelowp.check(model(text), feeds, "emulator:fp16", "exact", "bound:fp16").ok
    assert fakelowp.check(model(text), feeds, real_backend("onnxruntime,format=fp16")).ok
    with pytest.raises(fakelowp.Mismatch) as failure:
        fakelowp.check(model(text), feeds, Skewed(), "exact")
    assert "body" in str(onnx.load(failure.value.dump / "model.onnx"))
    assert cli("replay", failure.value.dump, "--backend", "emulator:fp32").exit_code == 0


def counter(limit):
    return model(f"""(float x) => (float y) {{
        go = Constant<value = bool {{1}}>()
        y = Loop("", go, x) <body = trip (int64 i, bool c, float v) => (bool d, float u) {{
            one = Constant<value = float {{1}}>()  end = Constant<value = float {{{limit}}}>()
            u = Add(v, one)  d = Less(u, end)
        }}>
    }}""")


def test_a_counter_that_stalls_ends_with_a_message(monkeypatch):
    monkeypatch.setattr(records, "MOST_TRIPS", 500)
    assert fakelowp.run(counter(300), f32(0), "emulator:fp16")["y"] == 300
    with pytest.raises(fakelowp.Error, match="Loop 'y': it has not ended after 500 trips"):
        fakelowp.run(counter(300), f32(0), "emulator:bf16")  # 256 + 1 is 256


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        ("(float[2] p) { p = SequenceEmpty() }", r"does not support SequenceEmpty \('p'\)"),
        (
            "(float[2] p, float[2] r) { p = Neg(x)  r = Neg(x) }",
            "must have 0 inputs and 1 outputs, not 0 and 2",
        ),
        ("(float[2] p) { p = Neg(z) }", "reads the tensor 'z', which nothing computes"),
    ],
)
def test_a_bad_branch_is_named(branch, message):
    text = f"""(float[2] x, bool c) => (float[2] y) {{
        y = If(c) <then_branch = a () => {branch}, else_branch = b () => (float[2] q) {{ q = Abs(x) }}> }}"""
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.run(model(text), {"x": X[0, :2], "c": True}, "emulator:fp16")
