import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fakelowp
from fakelowp.frontends import load_model
from fakelowp.frontends.onnx_model import from_onnx
from tests.frontends.onnx_builders import onnx_runtime, parse

X = np.random.default_rng(0).standard_normal((2, 4, 3, 3), np.float32)
HEAD = "(float[N,4,3,3] x) => (float[?,?,?,?] y)"
CHAIN = "(float[2] x) => (float[2] y) <float[2] w = {1, 2}> { a = Neg(x)  b = Mul(a, w)  y = Add(b, x) }"
ONES = {"x": np.ones(2, np.float32)}


def run(model, feeds):
    return fakelowp.run(model, feeds, "reference:fp32")


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "{ y = Softmax(x) }"),
        (11, "{ y = Softmax<axis = 3>(x) }"),
        (12, "{ y = LogSoftmax<axis = -2>(x) }"),
        (11, "{ a = ReduceSum<axes = [1], keepdims = 0>(x)  y = Unsqueeze<axes = [0]>(a) }"),
        (17, "{ y = ReduceMean<axes = [-1, 0]>(x) }"),
        (11, "{ a = Unsqueeze<axes = [0, 2]>(x)  y = Squeeze<axes = [0, 2]>(a) }"),
        (11, "{ a, y = Split<axis = 1, split = [1, 3]>(x) }"),
        (13, "{ a, y = Split<axis = 1>(x) }"),
        (11, "{ y = Dropout<ratio = 0.3>(x) }"),
        (11, "{ y = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(x) }"),
        (11, "<float[0] none = {}, int64[4] n = {2, 4, 5, 7}> { y = Resize(x, none, none, n) }"),
        (
            11,
            '<float[0] none = {}, int64[4] n = {2, 4, 2, 7}> { y = Resize<nearest_mode = "floor", '
            'coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, none, n) }',
        ),
        (10, "<float[4] s = {1, 1, 2, 3}> { y = Resize(x, s) }"),
        (9, '<float[4] s = {1, 1, 2, 2}> { y = Upsample<mode = "linear">(x, s) }'),
        (9, "{ y = Slice<starts = [1], ends = [3], axes = [1]>(x) }"),
        (9, "{ y = Clip<max = 0.25>(x) }"),
        (9, "{ y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x) }"),
        (9, "{ y, i = TopK<k = 2, axis = 1>(x) }"),
        (13, "{ c = Constant<value_floats = [1.0, 2.0, 3.0]>()  y = Mul(x, c) }"),
        (15, "<double c = {0.1}> { d = CastLike(c, x)  y = Mul(x, d) }"),
    ],
)
def test_older_forms_match_onnx_runtime_before_and_after_export(opset, body):
    model = parse(f"{HEAD} {body}", opset)
    want = onnx_runtime(model, {"x": X})["y"]
    np.testing.assert_allclose(run(model, {"x": X})["y"], want, 1e-5, 1e-6, strict=True)
    np.testing.assert_allclose(onnx_runtime(from_onnx(model).to_onnx(), {"x": X})["y"], want, 1e-5, 1e-6)


def test_group_normalisation_of_opset_18_has_a_scale_for_each_group():
    body = "<float[{0}] s = {{{1}}}> {{ y = GroupNormalization<num_groups = 2>(x, s, s) }}"
    old, new = parse(HEAD + body.format(2, "1, 5"), 18), parse(HEAD + body.format(4, "1, 1, 5, 5"), 21)
    np.testing.assert_array_equal(run(old, X)["y"], run(new, X)["y"])


def test_unsorted_nodes_and_duplicate_names():
    model = parse(CHAIN)
    model.graph.node.reverse()
    model.graph.node[0].name = model.graph.node[1].name = "same"
    assert [node.name for node in from_onnx(model).nodes] == ["a", "same", "same#2"]
    assert run(model, ONES)["y"].tolist() == [0, -1]


def test_an_input_with_an_initializer_is_a_constant_unless_it_is_fed():
    model = parse("(float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }")
    assert run(model, ONES)["y"].tolist() == [1, 2]
    assert run(model, {**ONES, "w": [7, 8]})["y"].tolist() == [7, 8]


def function(name, body, attributes=""):
    return (
        f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} {attributes} (a) => (b) {{ {body} }}'
    )


def test_local_functions_are_inlined_with_their_attributes():
    inner = function("leak", "t = Neg(a)  b = LeakyRelu<alpha: float = @slope>(t)", "<slope: float = 0.5>")
    outer = function("twice", "t = local.leak(a)  u = Neg(t)  b = local.leak<slope = 0.25>(u)")
    model = parse("(float[2] x) => (float[2] y) { t = local.twice(x)  y = Neg(t) }", functions=inner + outer)
    assert run(model, ONES)["y"].tolist() == [0.125, 0.125]


def test_functions_that_recurse_or_explode_are_refused():
    main = "(float[2] x) => (float[2] y) { y = local.f0(x) }"
    with pytest.raises(fakelowp.Error, match="call themselves"):
        from_onnx(parse(main, functions=function("f0", "b = local.f0(a)")))
    doubling = "".join(function(f"f{i}", f"t = local.f{i + 1}(a)  b = local.f{i + 1}(t)") for i in range(40))
    with pytest.raises(fakelowp.Error, match="1,000,000 nodes"):
        from_onnx(parse(main, functions=doubling))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ a = Add(x, b)  b = Neg(a)  y = Neg(b) }", "cycle through (Add 'a'|Neg 'b')"),
        ("{ y = Add(x, ghost) }", "'ghost', which nothing computes"),
        ("{ y = Neg(x)  y = Abs(x) }", "already has a value"),
        ("{ a = Neg(x) }", "nothing computes the output 'y'"),
        ("{ y = Add(x) }", "lacks its input 'B'"),
        ("{ y = Concat(x, x) }", "lacks its attribute 'axis'"),
        ("{ y = Softmax<axes = 0>(x) }", "did you mean 'axis'"),
        ("{ y = Softmax<axis = 0.5>(x) }", "must be of type int"),
        ("{ y = Cast<to = 999>(x) }", "unknown element type"),
        ("{ a = Odd(x)  b = Odd(a)  y = local.Odd(b) }", r"Odd \('a' and 1 more\), local.Odd \('y'\)"),
    ],
)
def test_bad_graphs_are_refused_with_the_cause(body, message):
    with pytest.raises(fakelowp.Error, match=message):
        run(parse(f"(float[2] x) => (float[2] y) {body}"), ONES)


@pytest.mark.parametrize(
    "body",
    [
        "{ y = Expand(x, n) }",
        "{ y = Tile(x, n) }",
        "{ y = ConstantOfShape(n) }",
        "{ p = Concat<axis = 0>(n, n)  y = Pad(x, p) }",
        "<int64 zero = {0}, int64 one = {1}> { m = ReduceProd<keepdims = 0>(n)  y = Range(zero, m, one) }",
    ],
)
def test_shapes_made_at_run_time_are_limited(body):
    model = parse(f"(float[1,1] x, int64[2] n) => (y) {body}")
    with pytest.raises(fakelowp.Error, match="limit is 2,147,483,648 elements"):
        run(model, {"x": [[1]], "n": [10**6, 10**6]})


def test_declared_and_inferred_shapes_are_limited():
    with pytest.raises(fakelowp.Error, match=r"the input 'x'.*limit"):
        from_onnx(parse("(float[1000000,1000000] x) => (y) { y = Neg(x) }"))
    model = parse(CHAIN)
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(fakelowp.Error, match=r"the tensor 'w'.*limit"):
        from_onnx(model)
    outer = parse("(float[N,1] x) => (y) { t = Transpose(x)  y = Add(x, t) }")
    with pytest.raises(fakelowp.Error, match=r"Add 'y'.*limit"):
        load_model(outer, np.ones((10**5, 1), np.float32))


def save_external(folder, location, **entries):
    model = parse(CHAIN)
    tensor = numpy_helper.from_array(np.zeros(2, np.float32), "w")
    onnx.external_data_helper.set_external_data(tensor, location, **entries)
    tensor.ClearField("raw_data")
    model.graph.initializer[0].CopyFrom(tensor)
    folder.mkdir(exist_ok=True)
    (folder / "modèle 1.onnx").write_bytes(model.SerializeToString())
    return folder / "modèle 1.onnx"


def test_external_data(tmp_path):
    (tmp_path / "poids é").write_bytes(np.float32([9, 3, 4]).tobytes())
    path = save_external(tmp_path, "poids é", offset=4, length=8)
    assert run(path, ONES)["y"].tolist() == [-2, -3]
    assert load_model(path)[0].sources == (path, tmp_path / "poids é")
    with pytest.raises(fakelowp.Error, match="give the model as a path"):
        run(onnx.load(path, load_external_data=False), ONES)
    with pytest.raises(fakelowp.Error, match="truncated"):
        run(save_external(tmp_path, "poids é", offset=8), ONES)
    with pytest.raises(fakelowp.Error, match="not a file"):
        run(save_external(tmp_path, "absent"), ONES)


@pytest.mark.parametrize("location", ["../other", "..\\other", "{absolute}", "link"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    (tmp_path / "other").write_bytes(bytes(8))
    path = save_external(tmp_path / "model", location.format(absolute=tmp_path / "other"))
    (path.parent / "link").symlink_to(tmp_path / "other")
    with pytest.raises(fakelowp.Error, match="outside the model's folder"):
        run(path, ONES)


def test_a_model_and_its_data_may_both_be_links_into_another_folder(tmp_path):
    path = save_external(tmp_path / "snapshot", "weights")
    (path.parent / "weights").write_bytes(np.float32([3, 4]).tobytes())
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert run(path, ONES)["y"].tolist() == [-2, -3]


def test_every_truncation_is_refused(tmp_path):
    model = parse(CHAIN)
    del model.opset_import[1]
    data, path = model.SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(fakelowp.Error, match="truncated"):
            load_model(path)


def test_other_kinds_of_model(tmp_path):
    (tmp_path / "onnx.pb").write_bytes(parse(CHAIN).SerializeToString())
    assert run(tmp_path / "onnx.pb", ONES)["y"].tolist() == [0, -1]
    newer = helper.make_model(parse(CHAIN).graph, opset_imports=[helper.make_opsetid("", 999)])
    for model, message in (
        (newer, "upgrade"),
        ("m.pt", "pickle"),
        (3, "not int"),
        ("no.onnx", "cannot read"),
    ):
        with pytest.raises(fakelowp.Error, match=message):
            load_model(model)


def test_a_mask_that_is_filled_with_the_lowest_float_stays_finite():
    fill = "m = ConstantOfShape<value = float[1] {-3.4028234663852886e38}>(s)"
    model, x = (
        parse(f"(float[N] x) => (float[N] y) {{ s = Shape(x)  {fill}  y = Mul(x, m) }}"),
        np.float32([0, 1]),
    )
    assert fakelowp.run(model, x, "reference:fp16")["y"].tolist() == [0, -65504]
    assert np.isnan(fakelowp.run(model, x, "reference:fp16,extreme_constants=round")["y"][0])
