"""What is named as the cause, and what is said when nothing can be."""

import math
from itertools import pairwise

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.cli import main
from fakelowp.scanning.stepping import Stepper
from tests.scanning.cases import causes, model_of, rms_norm, stack_of_norms

UNIFORM = np.random.default_rng(0).uniform(1, 8, 4096).astype(np.float32)


def chain(source, result, step="step", length=80):
    names = [source, *(f"{result}{i}" for i in range(1, length)), result]
    return " ".join(f"{after} = Add({before}, {step})" for before, after in pairwise(names))


@pytest.mark.parametrize(
    "body",
    [
        "<float epsilon = {1e-12}> { a = Add(x, epsilon)  y = Round(a) }",
        "<float high = {1e6}> { a = Min(x, high)  y = Floor(a) }",
        "<float[2] c = {1, 1e-12}, int64[1] i = {1}> { u = Unsqueeze(x, i)  a = Mul(u, c)  y = Round(a) }",
    ],
)
@pytest.mark.parametrize("profile", ["fp16-acc32", "h100", "nnpi"])
def test_a_bystanding_event_is_not_blamed_for_rounding(body, profile):
    harmful = fakelowp.scan(model_of(body), UNIFORM, profile).harmful
    assert harmful and {finding.event for finding in harmful} == {"rounding"}


def test_a_stall_is_not_put_down_to_an_underflow_beside_it():
    x = np.float32([1] * 3000 + [1e-12] * 4000)
    assert causes(fakelowp.scan(model_of("{ y = ReduceSum(x) }"), x)) == [("y", "stall")]


def test_one_quiet_node_among_noisier_ones_is_found():
    noise = " ".join(f"n{i + 1} = Add(n{i}, z)" for i in range(40))
    body = f"""<float n = {{2048}}, float power = {{16}}> {{ n0 = ReduceSum(z)  {noise}
        total = ReduceSum(x)  mean = Div(total, n)  y = Pow(mean, power) }}"""
    model = model_of(body, "float[N] x, float[M] z", "y, n40")
    result = fakelowp.scan(model, {"x": np.ones(2056), "z": np.full(64, 0.3)})
    assert causes(result) == [("total", "rounding")]


def test_each_broken_output_has_its_own_cause():
    model = model_of(
        f"<float step = {{0.0004}}> {{ {rms_norm('x', 'y')} {chain('z', 'drift')} }}",
        "float[N] x, float[1] z",
        "y, drift",
    )
    result = fakelowp.scan(model, {"x": [300, 200], "z": [1]})
    assert causes(result) == [("y_square", "overflow"), ("", "rounding")]


def test_no_share_of_a_spread_error_is_called_harmful():
    model = model_of(f"<float step = {{0.0004}}> {{ {chain('x', 'y')} }}")
    assert causes(fakelowp.scan(model, [1], tolerance=1e-4)) == [("", "rounding")]


def test_many_small_underflows_are_named_together():
    terms = " ".join(f"t{i} = Mul(x, tiny)  u{i} = Mul(t{i}, large)" for i in range(20))
    names = ", ".join(f"u{i}" for i in range(20))
    constants = "<float tiny = {1e-4}, float large = {6e4}, float c = {0.04}>"
    model = model_of(f"{constants} {{ {terms}  y = Sum(c, {names}) }}")
    assert causes(fakelowp.scan(model, [2e-5])) == [("", "underflow")]


def test_two_events_that_need_each_other_are_named_without_a_third():
    body = """<float k = {1000}> { a = Mul(x, k)  b = Mul(k, x)  c = Mul(x, x)  t = Tanh(c)
        least = Min(a, b)  root = Sqrt(least)  y = Add(root, t) }"""
    result = fakelowp.scan(model_of(body), [300])
    assert [(each.node, each.together) for each in result.harmful] == [("a", 2), ("b", 2)]


def test_a_nan_that_no_node_makes_alone_is_traced():
    body = (
        f"<float step = {{0.0004}}, float c = {{1.01}}> {{ {chain('x', 'a')}  d = Sub(a, c)  y = Sqrt(d) }}"
    )
    (finding,) = fakelowp.scan(model_of(body), [1], tolerance=0.1).harmful
    assert (finding.node, finding.event, finding.effect) == ("", "nan", math.inf)
    assert "at Sqrt 'y'" in finding.detail


@pytest.mark.parametrize(("x", "node", "step"), [([np.nan, 4], "a", "input x"), ([-1, 4], "root", "result")])
def test_a_nan_that_fp32_has_too_is_traced_and_is_no_harm(x, node, step):
    result = fakelowp.scan(model_of("{ a = Add(x, x)  root = Sqrt(a)  y = Neg(root) }"), x)
    assert [(each.node, each.step, each.event, each.harmful) for each in result.findings] == [
        (node, step, "nan", False)
    ]
    assert "1 of the 2 values" in str(result)


@pytest.mark.parametrize("verb", ["scan", "fix"])
@pytest.mark.parametrize("x", [[], [np.nan], [np.inf, np.nan]])
def test_judging_nothing_is_an_error(tmp_path, verb, x):
    onnx.save(model_of("{ y = Mul(x, x) }"), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=np.float32(x))
    result = CliRunner().invoke(main, [verb, str(tmp_path / "m.onnx"), "--inputs", str(tmp_path / "in.npz")])
    assert result.exit_code == 2 and "nothing to judge" in result.stderr
    assert len([*tmp_path.iterdir()]) == 2


def test_an_empty_sample_among_others_is_noted():
    result = fakelowp.scan(model_of("{ y = Neg(x) }"), [{"x": [1]}, {"x": []}])
    assert result.notes == ["The output 'y' is empty in fp32 (sample 2)."]


def test_an_output_that_should_be_empty_and_is_not_is_harm():
    model = model_of("{ s = Mul(x, x)  lost = IsInf(s)  y = NonZero(lost) }")
    assert causes(fakelowp.scan(model, [300]))[0] == ("s", "overflow")


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_nodes_that_were_not_emulated_lead_the_headline(dtype, without_sinh):
    model = model_of("{ a = Neg(x)  y = Sinh(a) }", f"{dtype}[N] x")
    result = fakelowp.scan(model, [1], fallback="onnxruntime")
    assert result.headline.startswith("1 node was not emulated (Sinh)") and "off by 0%" not in result.headline
    assert result.to_json()["not_emulated"] == {"y": "Sinh"}
    assert "is not fully checked" in result.to_html()


def test_a_fallback_that_overflows_in_a_half_model_is_the_cause(without_sinh):
    model = model_of("{ a = Sinh(x)  y = Log(a) }", "float16[N] x")
    assert causes(fakelowp.scan(model, [1, 20], fallback="onnxruntime")) == [("a", "overflow")]


def test_the_command_does_not_pass_a_model_of_which_nothing_was_emulated(tmp_path, without_sinh):
    onnx.save(model_of("{ y = Sinh(x) }"), model := tmp_path / "m.onnx")
    np.save(inputs := tmp_path / "in.npy", np.float32([1]))
    for verb in ("scan", "fix"):
        result = CliRunner().invoke(
            main, [verb, str(model), "--inputs", str(inputs), "--fallback", "onnxruntime"]
        )
        assert result.exit_code == 2 and "nothing to judge" in result.stderr


def test_names_stay_on_their_line(tmp_path):
    name = "x\x1b[2J\nPass"
    model = model_of("{ y = Mul(x, x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].input[1] = name
    model.graph.node[0].name = name
    model.graph.node[0].metadata_props.add(key="fakelowp.module", value=name)
    onnx.save(model, path := tmp_path / f"{name}.onnx")
    np.save(inputs := tmp_path / "in.npy", np.float32([1e6, np.nan]))
    printed = [
        CliRunner().invoke(main, [verb, str(path), "--inputs", str(inputs)], color=True).stdout
        for verb in ("scan", "fix")
    ]
    for text in [*printed, str(fakelowp.scan(path, inputs))]:
        assert "\\nPass" in text and "\x1b[2J" not in text and "\nPass" not in text


def scan_stack(gains, **options):
    return fakelowp.scan(stack_of_norms(len(gains)), {"x": [3, 4, 5, 6], "gains": gains}, **options)


def test_the_work_grows_with_the_graph_and_not_with_its_findings(monkeypatch):
    runs, wide = [], Stepper.wide
    monkeypatch.setattr(Stepper, "wide", lambda *arguments: runs.append(0) or wide(*arguments))
    counts = []
    for layers in (10, 100):
        result = scan_stack([100] * layers, tolerance=0.002)
        assert {each.node for each in result.harmful} >= {f"n{layer}_square" for layer in range(layers)}
        assert len(result.groups[0].findings) == layers
        counts.append(len(runs) - sum(counts))
    assert counts[1] < 12 * counts[0]


def test_one_harmful_event_among_many_harmless_repeats_is_found():
    layers = " ".join(f"s{k} = Mul(x, x)  t{k} = Min(s{k}, c{int(k == 17)})" for k in range(40))
    total = ", ".join(f"t{k}" for k in range(40))
    model = model_of(
        f"<float c0 = {{1}}, float c1 = {{1e6}}> {{ {layers}  all = Max({total})  y = Log(all) }}"
    )
    result = fakelowp.scan(model, [300])
    assert {each.node for each in result.harmful} <= {"s17", "t17"} and result.harmful


def test_a_fallback_may_pass_sequences_and_results_of_unknown_type():
    pytest.importorskip("onnxruntime")
    model = model_of(
        """<int64 one = {1}, int32 axis = {0}> { s = Mul(x, x)  r = Sqrt(s)  pieces = SplitToSequence(r)
        piece = SequenceAt(pieces, one)  n = Shape(piece)  wider = com.microsoft.ExpandDims(n, axis)
        size = Reshape(wider, n)  y = Expand(piece, size) }""",
        outputs="float[1] y",
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    assert fakelowp.run(model, [1, 300], "emulator:fp16", fallback="onnxruntime")["y"] == math.inf
    assert causes(fakelowp.scan(model, [1, 300], fallback="onnxruntime")) == [("s", "overflow")]


def test_many_overflows_that_do_harm_only_together_are_all_listed():
    result = scan_stack([100] * 30, tolerance=0.2)
    assert causes(result) == [("", "overflow")]
    assert sum(each.event == "overflow" for each in result.harmless) == 30


def test_an_output_of_another_shape_is_not_said_to_hold_nan():
    body = "<float edge = {1000}> { c = Greater(x, edge)  picked = Compress(x, c)  y = Neg(picked) }"
    result = fakelowp.scan(model_of(body), [1000.1, 2000])
    assert causes(result) == [("c", "rounding")] and "the outputs have other shapes" in result.headline
    assert "shapes differ from Compress 'picked'" in str(result)
