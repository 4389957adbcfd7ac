import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.cli import main
from fakelowp.frontends import load_model
from tests.frontends.onnx_builders import onnx_runtime, parse
from tests.scanning.cases import CASES, model_of, normal, rms_norm, stack_of_norms, with_constants


@pytest.fixture
def fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(model, feeds, *arguments):
        onnx.save(model, "m.onnx")
        np.savez("in.npz", **feeds)
        return CliRunner().invoke(main, ["fix", "m.onnx", "--inputs", "in.npz", *arguments])

    return invoke


def kept(result):
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    onnx.checker.check_model(report["output"], full_check=True)
    with open(report["names"]) as names:
        assert names.read().splitlines() == report["fp32_nodes"]
    return report["fp32_nodes"]


NEEDED = {
    "square": ["y"],
    "square, decomposed": ["square", "variance", "padded", "deviation"],
    "late NaN": ["product", "y"],
    "late NaN, decomposed": ["product", "square", "mean", "padded", "root", "y"],
    "epsilon": ["y"],
    "epsilon, decomposed": ["padded", "deviation"],
    "mask": ["masked", "y"],
    "mask, decomposed": ["masked", "top", "low"],
    "stall": ["y"],
    "stall, as a product": ["y"],
}


@pytest.mark.parametrize("name", CASES)
def test_fix_restores_the_right_value_with_only_the_nodes_that_it_needs(fix, name):
    case = CASES[name]
    result = fix(case.model, case.feeds, "--json")
    assert kept(result) == NEEDED[name]
    assert json.loads(result.stdout)["minimal"]
    for backend in ("reference:fp16", "emulator:fp16"):
        np.testing.assert_allclose(fakelowp.run("m-mixed.onnx", case.feeds, backend)["y"], case.right, 2e-3)
    np.testing.assert_allclose(onnx_runtime("m-mixed.onnx", case.feeds)["y"], case.right, 2e-3)
    assert not fakelowp.scan("m-mixed.onnx", case.feeds).harmful


def test_the_rest_is_narrow_and_the_interface_is_unchanged(fix):
    text = """(float[N,1,2,2] x, int64[N] n) => (float[?,?,?,?] y, float[?,?,?,?] a, int64[?] m)
    <float[1,1,1,1] w = {2}, float[4] scales = {1, 1, 2, 2}> {
        a = Conv(x, w)  b = Resize(a, "", scales)  s = Mul(b, b)  t = Transpose(s)  r = Sqrt(t)
        f = Cast<to = 1>(n)  size = Shape(r)  z = ConstantOfShape(size)  y = Sum(r, f, z)  m = Neg(n) }"""
    feeds = {"x": np.full((1, 1, 2, 2), 200, np.float32), "n": np.array([3])}
    assert kept(fix(parse(text), feeds, "--json", "--output", "out/f.onnx")) == ["s", "r"]
    before, after = load_model("m.onnx")[0], load_model("out/f.onnx")[0]
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    assert [after.types[name].dtype for name in after.outputs] == [np.float32, np.float32, np.int64]
    narrow = [node.name for node in after.nodes if after.types[node.outputs[0]].dtype == np.float16]
    assert {"a", "b", "y"} <= {*narrow}
    assert sorted(array.dtype.name for array in after.constants.values()) == ["float16", "float32"]
    assert (onnx_runtime("out/f.onnx", feeds)["y"] == 403).all()


def test_cancellation_needs_the_nodes_before_it(fix):
    text = """(float[N] x) => (float[?] y) <float c = {1000}>
    { a = Tanh(x)  b = Add(a, c)  d = Sub(b, c)  y = Sigmoid(d) }"""
    assert kept(fix(parse(text), {"x": np.float32([0.2, -0.3])}, "--json")) == ["b", "d"]


@pytest.mark.parametrize(
    "text",
    [
        "(float16[N] x) => (float16[?] y) { s = Mul(x, x)  t = Abs(s)  y = Sqrt(t) }",
        "(float[N] x) => (float[?] y) { a = Abs(x)  h = Cast<to = 10>(a)  s = Mul(h, h)  t = Abs(s)"
        "  w = Cast<to = 1>(t)  y = Sqrt(w) }",
    ],
)
def test_a_model_that_is_already_half_or_mixed(fix, text):
    assert kept(fix(parse(text), {"x": np.float32([300])}, "--json"))[:2] == ["s", "t"]
    assert fakelowp.run("m-mixed.onnx", [300], "reference:fp16")["y"] == 300


def test_the_lowest_float32_becomes_the_lowest_half(fix):
    text = """(float[N] x) => (float[?] y) <float lowest = {-3.4028234663852886e38}>
    { mask = Mul(x, lowest)  y = Softmax(mask) }"""
    assert kept(fix(parse(text), {"x": np.float32([0, 1])}, "--json")) == []
    assert [*load_model("m-mixed.onnx")[0].constants.values()] == [-65504]
    (finding,) = fakelowp.scan("m.onnx", [0, 1]).findings
    assert (finding.node, finding.step, finding.harmful) == ("mask", "input lowest", False)


def test_a_sound_model_needs_no_node(fix):
    result = fix(CASES["square"].model, {"x": np.float32([1, 2, 3, 4])})
    assert (result.exit_code, result.stdout[:18]) == (0, "No node needs fp32")


def test_bf16(fix):
    assert kept(
        fix(CASES["stall"].model, CASES["stall"].feeds, "--json", "--profile", "fp16,format=bf16")
    ) == ["y"]


def test_it_says_so_when_no_set_works(fix, tmp_path):
    result = fix(parse("(float16[N] x) => (float16[?] y) { y = Mul(x, x) }"), {"x": np.float16([300])})
    assert result.exit_code == 1
    assert result.stdout.startswith("No set of nodes fixes the model")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "m.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--output", "m.onnx"], "another --output"), (["--profile", "fp32"], "fp16 or bf16")],
)
def test_bad_requests(fix, arguments, message):
    result = fix(CASES["stall"].model, CASES["stall"].feeds, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_float64_model_is_refused_and_not_called_sound(tmp_path):
    onnx.save(parse("(double[1] x) => (double[1] y) { y = Mul(x, x) }"), model := tmp_path / "model.onnx")
    np.savez(inputs := tmp_path / "in.npz", x=[300.0])
    result = CliRunner().invoke(main, ["fix", str(model), "--inputs", str(inputs)])
    assert result.exit_code == 2 and "export the model in float32" in result.output


LOUD = {"x": np.float32([300, 280, 100, 200])}


def changes(result):
    kept(result)
    return {key: names for key, names in json.loads(result.stdout)["changes"].items() if names}


def test_an_invalid_model_is_named_and_nothing_is_written(fix, tmp_path):
    model = parse('(float16[1,1,2,2] x) => (float16[1,1,4,4] y) { y = Resize(x, "", scales) }')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float16([1, 1, 2, 2]), "scales"))
    (tmp_path / "m-mixed.onnx").write_text("an earlier one")
    result = fix(model, {"x": np.float16([[[[1, 2], [3, 4]]]])})
    assert result.exit_code == 2 and "m.onnx is not valid ONNX" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "m-mixed.onnx", "m.onnx"]
    assert (tmp_path / "m-mixed.onnx").read_text() == "an earlier one"


def test_an_output_never_takes_another_type_than_the_declared_one(fix):
    assert fix(parse("(float[N] x) => (float16[N] y) { y = Neg(x) }"), LOUD).exit_code == 2


@pytest.mark.parametrize("dtype", ["float", "float16", "bfloat16"])
@pytest.mark.parametrize("profile", ["fp16", "bf16"])
def test_the_declarations_are_kept_also_for_an_output_that_is_an_input(fix, dtype, profile):
    text = f"({dtype}[N] x) => ({dtype}[width] y, {dtype}[N] x) {{ {rms_norm('x', 'y')} }}"
    model = parse(text, opset=22)
    model.metadata_props.add(key="labels", value="cat, dog")
    kept(fix(model, LOUD, "--json", "--profile", profile))
    written = onnx.load("m-mixed.onnx")
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert model.metadata_props[0] in written.metadata_props and written.opset_import[0].version == 22


def test_it_says_all_that_it_changed(fix):
    text = """(float[N] x, float[1] gain) => (float[N] y)
        <float[1] gain = {2}, float high = {3.4028234663852886e38}> {
        s = Mul(x, x)  m = ReduceMean<axes = [0]>(s)  r = Sqrt(m)  d = Div(x, r)  g = Mul(d, gain)
        y = Min(g, high)  unused = Neg(x) }"""
    assert changes(fix(parse(text, opset=9), LOUD, "--json")) == {
        "added_casts": ["x/fp16", "r/fp16", "y/fp32"],
        "narrowed_nodes": ["d", "g", "y"],
        "converted_constants": ["gain", "high"],
        "clipped_constants": ["high"],
        "removed_nodes": ["unused"],
        "rewritten_nodes": ["m"],
        "fixed_inputs": ["gain"],
        "opsets": ["ai.onnx 9 to 18"],
    }
    assert "Casts added (3): 'x/fp16', 'r/fp16', 'y/fp32'" in fix(parse(text, opset=9), LOUD).stdout


def test_the_models_own_casts_change_only_if_they_must_and_it_says_so(fix):
    model = parse("(float[N] x) => (float[N] y) { h = Cast<to = 10>(x)  w = Cast<to = 1>(h)  y = Sqrt(w) }")
    assert changes(fix(model, LOUD, "--json")) == {}
    feeds = {"x": np.float32([1e6])}
    assert changes(fix(model, feeds, "--json")) == {"changed_casts": ["h", "w"]}
    assert fix(model, feeds).stdout.startswith("Moving the model's own Casts takes the error from NaN or inf")


def test_it_mends_small_outputs_beside_large_ones(fix):
    text = f"(float[4] x, float[4] b) => (float[8] y) {{ {rms_norm('x', 'n')} y = Concat<axis = 0>(b, n) }}"
    feeds = LOUD | {"b": np.float32([12, 40, 600, 640])}
    assert kept(fix(parse(text), feeds, "--json")) == ["n_square", "n_mean", "n_root"]


def test_an_overflow_that_the_sample_hardly_shows_is_mended():
    body = f"{{ {rms_norm('x', 'a')} n = Neg(x) {rms_norm('n', 'b')} c = Mul(b, gate)  y = Add(a, c) }}"
    gated = model_of(body, "float[4] x, float[1] gate", "float[4] y")
    result = fakelowp.fix(gated, LOUD | {"gate": [0.015]}, "h100")
    assert not fakelowp.scan(result.model, LOUD | {"gate": [0.2]}, "h100").harmful


def test_a_harmless_overflow_is_mended_too():
    model = model_of("<float three = {3}> { cube = Pow(x, three)  t = Tanh(cube)  y = Neg(t) }")
    assert fakelowp.fix(model, [50]).reasons == {"cube": "overflow", "t": "overflow"}


@pytest.mark.parametrize("body", [f"{{ {rms_norm('x', 'y')} }}", CASES["square"].body])
def test_values_near_the_limit_get_room(body):
    result = fakelowp.fix(model_of(body), [70, -70, 20, 5])
    assert result.error_before < 0.002 and set(result.reasons.values()) == {"headroom"}
    assert not fakelowp.scan(result.model, [280, -280, 80, 20]).harmful
    assert not fakelowp.fix(model_of(body), [7, -7, 2, 0.5]).nodes


def test_what_is_added_to_a_mask_is_wide():
    body = """<float lowest = {-3.4028234663852886e38}>
        { mask = Mul(hide, lowest)  masked = Add(x, mask)  y = Softmax(masked) }"""
    result = fakelowp.fix(model_of(body, "float[N] x, float[N] hide"), {"x": [1, 2], "hide": [0, 1]})
    assert result.nodes == ["masked", "y"]
    assert np.isfinite(
        fakelowp.run(result.model, {"x": [-20, -21], "hide": [1, 1]}, "emulator:fp16")["y"]
    ).all()


def test_repeated_layers_are_treated_alike():
    result = fakelowp.fix(stack_of_norms(3), {"x": [1, 2, 3, 4], "gains": [1, 300, 1]})
    assert [result.reasons[f"n{layer}_square"] for layer in range(3)] == ["repeated", "overflow", "repeated"]
    assert "n0" not in result.nodes
    assert not fakelowp.scan(result.model, {"x": [1, 2, 3, 4], "gains": [300, 1, 300]}).harmful


def test_it_aims_below_the_tolerance():
    assert fakelowp.fix(CASES["stall"].model, np.ones(2080)).nodes == ["y"]  # 1.5% off
    assert fakelowp.fix(CASES["stall"].model, np.ones(2060)).nodes == []


def test_samples_that_are_kept_aside_test_the_choice():
    model, quiet = CASES["square"].model, [{"x": normal(4) * gain} for gain in (1, 2, 3)]
    result = fakelowp.fix(model, quiet)
    assert (result.held_out, result.chose_again, result.nodes) == (1, False, [])
    assert result.held_out_error == fakelowp.scan(model, quiet[2]).errors["y"] > 0
    assert "On the sample kept aside" in str(result)
    result = fakelowp.fix(model, [*quiet, CASES["square"].feeds])
    assert (result.held_out_error, result.chose_again, result.nodes) == (1, True, ["y"])
    assert result.error < 0.002 and "unsafe on the sample kept aside" in str(result)


def stored(model):
    return {tuple(each.dims): each.data_type for each in model.graph.initializer}


@pytest.mark.parametrize(("unread", "dtype"), [(2, onnx.TensorProto.FLOAT16), (1e6, onnx.TensorProto.FLOAT)])
def test_a_table_is_narrow_if_all_its_rows_fit(unread, dtype):
    model = model_of(f"{{ e = Gather(table, x)  {rms_norm('e', 'y')} }}", "int64[1] x")
    result = fakelowp.fix(with_constants(model, table=np.float32([[300, -100], [1, unread]])), [0])
    assert stored(result.model)[2, 2] == dtype


@pytest.mark.parametrize(("gain", "dtype"), [(1, onnx.TensorProto.FLOAT16), (1e5, onnx.TensorProto.FLOAT)])
def test_a_large_weight_of_a_wide_node_is_stored_narrow_if_it_fits(gain, dtype):
    model = with_constants(
        model_of(f"{{ p = MatMul(x, w)  {rms_norm('p', 'y')} }}"), w=gain * normal(256, 256)
    )
    result = fakelowp.fix(model, x := 5000 * normal(256), "h100")
    assert "p" in result.nodes and stored(result.model)[256, 256] == dtype
    np.testing.assert_allclose(
        onnx_runtime(result.model, {"x": x})["y"], onnx_runtime(model, {"x": x})["y"], atol=5e-3
    )


def test_from_python(tmp_path):
    case = CASES["square"]
    onnx.save(case.model, path := tmp_path / "m.onnx")
    result = fakelowp.fix(path, case.feeds, output=tmp_path / "out.onnx")
    assert result.model == onnx.load(tmp_path / "out.onnx") and (result.nodes, result.error_before) == (
        ["y"],
        1,
    )
    assert (tmp_path / "out.fp32.txt").read_text() == "y\n"
    with pytest.raises(fakelowp.Error, match="another output"):
        fakelowp.fix(path, case.feeds, output=path)


def test_for_a_module_it_names_the_submodules():
    torch = pytest.importorskip("torch")
    layers = [torch.nn.Tanhshrink(), torch.nn.LayerNorm(4), torch.nn.Tanh(), torch.nn.Linear(4, 2)]
    result = fakelowp.fix(torch.nn.Sequential(*layers).eval(), [np.tile(LOUD["x"], (n, 1)) for n in (2, 3)])
    assert result.modules == ["1"] and "In the modules: 1" in str(result) and result.held_out_error < 0.02


def test_it_mends_what_follows_a_fallbacks_own_operator():
    pytest.importorskip("onnxruntime")
    body = "{ i = com.microsoft.Inverse(x)  s = Mul(i, i)  r = Sqrt(s)  y = Log(r) }"
    model = model_of(body, "float[1,1] x", "float[1,1] y")
    model.opset_import.add(domain="com.microsoft", version=1)
    result = fakelowp.fix(model, [[1 / 300]], fallback="onnxruntime")
    assert result.nodes == ["s", "r"] and 0 < result.error < 1e-3
