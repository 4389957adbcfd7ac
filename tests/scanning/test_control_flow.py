"""Findings inside If, Loop and Scan, and fixes there."""

import numpy as np
import onnx
import pytest

import fakelowp
from tests.frontends.onnx_builders import onnx_runtime
from tests.scanning.cases import causes, model_of, normal, rms_norm, with_constants

LOUD = np.float32([300, -300, 100, -100])
BRANCH = model_of(
    f"""{{ y = If(c) <then_branch = a () => (float[4] n) {{ {rms_norm("x", "n")} }},
        else_branch = b () => (float[4] n) {{ n_square = Neg(x)  n = Abs(n_square) }}> }}""",
    "float[4] x, bool c",
    "float[4] y",
)


def loop(body, trips):
    text = f"""<int64 trips = {{{trips}}}, bool yes = {{1}}, float[1] one = {{1}}, float[1] end = {{2100}}> {{
        y = Loop(trips, yes, x)
        <body = b (int64 i, bool c, float[1] h) => (bool go, float[1] next) {{ {body} }}> }}"""
    return model_of(text, "float[1] x", "float[1] y")


def test_a_fault_inside_a_branch_is_found_and_mended():
    taken = {"x": LOUD, "c": np.array(True)}
    assert causes(fakelowp.scan(BRANCH, taken)) == [("n_square", "overflow")]
    result = fakelowp.scan(BRANCH, [taken, {"x": LOUD, "c": np.array(False)}])
    assert [each.name for each in result.nodes if "square" in each.name] == ["n_square", "n_square#2"]
    fixed = fakelowp.fix(BRANCH, taken)
    assert fixed.nodes[:3] == ["n_square", "n_mean", "n_root"] and "n" in fixed.changes["narrowed_nodes"]
    assert not fakelowp.scan(fixed.model, taken).harmful
    np.testing.assert_allclose(onnx_runtime(fixed.model, taken)["y"], onnx_runtime(BRANCH, taken)["y"], 2e-3)


def test_an_overflow_on_a_later_trip_is_one_finding():
    model = loop("go = Identity(c)  next = Add(h, h)", 20)
    (finding,) = fakelowp.scan(model, [1]).findings
    assert (finding.node, finding.event, finding.harmful) == ("next", "overflow", True)
    assert fakelowp.run(fakelowp.fix(model, [1]).model, [1], "emulator:fp16")["y"] == 2**20


def test_a_loop_that_never_ends_in_half_is_cut_short():
    result = fakelowp.scan(loop("next = Add(h, one)  go = Less(next, end)", 10**9), [2040])
    assert [each.node for each in result.harmful] == ["next"]
    assert "where fp32 ends after 60" in str(result)


def test_a_condition_that_flips_is_the_cause():
    model = model_of(
        """<float edge = {1000}> { c = Greater(x, edge)  y = If(c) <
        then_branch = a () => (float[1] p) { p = Abs(x) },
        else_branch = b () => (float[1] m) { m = Neg(x) }> }"""
    )
    assert causes(fakelowp.scan(model, [1000.1])) == [("c", "rounding")]


@pytest.mark.parametrize("profile", ["fp16", "h100"])
def test_a_scan_has_the_error_of_a_whole_run_and_its_weights_shrink(profile):
    body = """{ last, y = Scan(h0, x) <num_scan_inputs = 1, body = b (float[256] h, float[256] row)
        => (float[256] next, float[256] out)
        { p = MatMul(h, w)  s = Add(p, row)  next = Tanh(s)  out = Neg(next) }> }"""
    model = with_constants(
        model_of(body, "float[T,256] x", "float[T,256] y"), h0=normal(256), w=normal(256, 256) / 20
    )
    got, true = (fakelowp.run(model, normal(5, 256), f"emulator:{each}")["y"] for each in (profile, "fp32"))
    assert fakelowp.scan(model, normal(5, 256), profile).error == pytest.approx(
        np.abs(got - true).max(), rel=0.01
    )
    weights = fakelowp.fix(model, normal(5, 256), profile).model.graph.initializer
    assert [each.data_type for each in weights if len(each.dims) == 2] == [onnx.TensorProto.FLOAT16]


def test_a_quantiser_inside_a_branch():
    model = model_of(
        """<float s = {0.01}, int8 z = {0}, bool c = {1}> { y = If(c)
        <else_branch = b () => (float[N] m) { m = Neg(x) },
        then_branch = a () => (float[N] p) { q = QuantizeLinear(x, s, z)
        p = DequantizeLinear(q, s, z) }> }"""
    )
    assert causes(fakelowp.scan(model, [1, 3], "fp32")) == [("q", "overflow")]


def test_a_branch_that_no_sample_took_is_pointed_out_and_stays_wide():
    quiet, loud = {"x": LOUD, "c": np.array(False)}, {"x": LOUD, "c": np.array(True)}
    assert "No sample took the path through Mul 'n_square'" in str(fakelowp.scan(BRANCH, quiet))
    assert not fakelowp.scan(BRANCH, [quiet, loud]).notes
    fixed = fakelowp.fix(BRANCH, quiet)
    assert set(fixed.reasons.values()) == {"untested"}
    assert not fakelowp.scan(fixed.model, loud).harmful


@pytest.mark.parametrize("draw", ["RandomUniform<shape = [1]>()", "RandomUniformLike<seed = 1.0>(one)"])
def test_each_trip_draws_afresh_and_alike_in_every_run(draw):
    totals = []
    for trips in range(1, 6):
        model = loop(f"go = Identity(c)  n = {draw}  next = Add(h, n)", trips)
        run, expected = fakelowp.compile(model, "emulator:fp16"), fakelowp.run(model, [0], "reference:fp16")
        assert all(run([0])["y"] == expected["y"] for _ in range(4))
        totals.append(expected["y"].item())
    assert np.ptp(np.diff(totals)) > 0.1
    result = fakelowp.scan(model, [0])
    assert result.error == pytest.approx(
        abs(totals[-1] / fakelowp.run(model, [0], "exact")["y"] - 1), abs=1e-6
    )
