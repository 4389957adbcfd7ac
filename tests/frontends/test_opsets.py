"""Old models mean what ONNX Runtime makes of the same file, and reach runtimes at their own opset."""

import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.dumps.reading import read_dump
from fakelowp.frontends import load_model
from fakelowp.frontends.onnx_downgrades import at_own_opset
from tests.backends.real import real_backend

f32, i64 = np.float32, np.int64
X = np.random.default_rng(0).integers(-9, 10, (2, 4, 4, 6)).astype(f32)
SPECIALS = np.resize(f32([np.inf, -np.inf, 1, -1]), X.shape)
CONSTANTS = {
    "grow": f32([1, 1, 1.5, 2]),
    "shrink": f32([1, 1, 0.6, 0.6]),
    "both": f32([1, 1, 1.5, 0.6]),
    "none": f32([]),
    "sizes": i64([2, 4, 5, 7]),
    "c": f32([1, 2, 3, 4]),
    "two": f32([1, -2]),
    "half": f32(0.5),
    "k": i64([2]),
    "one": i64([1]),
    "w": X[:, :, :2, :3],
    "wt": X.reshape(4, 2, 4, 6)[:, :, :2, :3],
    "index": i64([[[[1, 0]]]]),
    "update": f32([[[[50, 60]]]]),
}

# The nodes, the opsets to try, and those of them whose form is not restored.
CASES = [
    ("y = Clip<min=0.0>(x)", (7, 10), ()),
    ("y = Clip<max=2.0>(x)", (9,), ()),
    ("y = Clip(x)", (9,), ()),
    ("y = Softmax(x)", (7, 11, 13, 21), ()),
    ("y = LogSoftmax<axis=-2>(x)", (11, 13), ()),
    ("y = Softmax<axis=3>(x)", (9, 12), ()),
    ("y = Softmax<axis=0>(x)", (9, 12), ()),
    ("y = ReduceSum<axes=[1,2], keepdims=0>(x)", (7, 11), ()),
    ("y = ReduceSum(x, one)", (13, 17), ()),
    ("y = ReduceMean<axes=[-1]>(x)", (11, 17), ()),
    ("y = ReduceL2(x)", (7, 13, 18), ()),
    ("a = Unsqueeze<axes=[0,5]>(x)  y = Squeeze<axes=[5]>(a)", (7, 12), ()),
    ("a, y = Split<axis=3, split=[1,5]>(x)", (7, 11), ()),
    ("a, y = Split<axis=1>(x)", (7, 13, 17), ()),
    ("y = Slice<starts=[1,-3], ends=[100,-1], axes=[1,3]>(x)", (7, 9), ()),
    ("y = Slice<starts=[1], ends=[2]>(x)", (9,), ()),
    ("y = Pad<pads=[0,0,1,2,0,0,0,1], value=1.5>(x)", (7, 10), ()),
    ('y = Pad<pads=[0,0,1,2,0,0,0,1], mode="reflect">(x)', (10,), ()),
    ("y, i = TopK<k=2, axis=1>(x)", (7, 9), ()),
    ("y, i = TopK(x, k)", (10, 11), ()),
    ("y = Upsample<scales=[1.0,1.0,1.5,2.0]>(x)", (7, 8), ()),
    ('y = Upsample<mode="linear">(x, grow)', (9,), ()),
    ("y = Resize(x, grow)", (10,), ()),
    ("y = Resize(x, shrink)", (10,), ()),
    ("y = Resize(x, both)", (10,), (10,)),
    ("s = Identity(shrink)  y = Resize(x, s)", (10,), (10,)),
    ('y = Resize<mode="linear">(x, shrink)', (10,), ()),
    ("y = Resize(x, none, both)", (11, 13), ()),
    ('y = Resize<mode="cubic">(x, none, none, sizes)', (11,), ()),
    (
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", '
        'nearest_mode="floor">(x, none, grow)',
        (11,),
        (),
    ),
    ("y = Scatter<axis=3>(x, index, update)", (9, 10), ()),
    ("y = Dropout<ratio=0.3>(x)", (7, 10), ()),
    ("y = BatchNormalization<spatial=1>(x, c, c, c, c)", (7,), ()),
    ("y = BatchNormalization(x, c, c, c, c)", (9, 14, 15), ()),
    ("y = GroupNormalization<num_groups=2>(x, two, two)", (18,), (18,)),
    ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", (7, 11, 19, 22), ()),
    ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", (10, 12, 22), ()),
    ('y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)', (7, 11), ()),
    ('y = ConvTranspose<auto_pad="SAME_UPPER", strides=[1,2]>(x, wt)', (7, 11, 22), ()),
    ("y = ConvTranspose<output_shape=[4,12], strides=[1,2]>(x, wt)", (7, 11), ()),
    ("y = DepthToSpace<blocksize=2>(x)", (7, 11), ()),
    ("a = Flatten<axis=2>(x)  y = Gemm<transB=1>(a, a, half)", (7, 11), ()),
    ("a = Cast<to=6>(x)  y = CastLike(half, x)", (15,), ()),
    ("y = Selu(x)", (7, 22), ()),
]


def model(nodes, opset, types=("float", "float"), **constants):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> '
        f"g ({types[0]}[2,4,4,6] x) => ({types[1]}[] y) {{ {nodes} }}"
    )
    read = {name for node in parsed.graph.node for name in node.input}
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name)
        for name, array in (CONSTANTS | constants).items()
        if name in read
    )
    return parsed


@pytest.mark.parametrize(
    ("nodes", "opset", "restored"),
    [(nodes, opset, opset not in lost) for nodes, opsets, lost in CASES for opset in opsets],
)
def test_an_old_model_keeps_its_meaning_and_its_opset(nodes, opset, restored):
    backend = real_backend("onnxruntime,isolate=false")
    import onnxruntime

    given, x = model(nodes, opset), SPECIALS if "Clip" in nodes else X
    (wanted,) = onnxruntime.InferenceSession(given.SerializeToString()).run(None, {"x": x})
    for runner in ("reference:fp32", backend):
        np.testing.assert_allclose(fakelowp.run(given, x, runner)["y"], wanted, 1e-5, 1e-5, strict=True)
    written = at_own_opset(load_model(given)[0], backend.opsets)
    assert (written.opset_import[0].version == opset) == restored
    onnx.shape_inference.infer_shapes(written, check_type=True, strict_mode=True)


@pytest.mark.parametrize("backend", ["emulator:fp32", "reference:fp32"])
def test_an_old_clip_has_default_limits(backend):
    largest = np.finfo(f32).max
    for opset, limit in ((9, largest), (11, np.inf)):
        y = fakelowp.run(model("y = Clip(x)", opset), SPECIALS, backend)["y"]
        assert y.ravel()[:4].tolist() == [limit, -limit, 1, -1]


def test_opset_6_has_slopes_by_channel_and_trains_by_default():
    y = fakelowp.run(model("y = PRelu(x, c)", 6), X, "reference:fp32")["y"]
    np.testing.assert_array_equal(y, np.where(X < 0, X * CONSTANTS["c"][:, None, None], X))
    np.testing.assert_array_equal(fakelowp.run(model("y = Dropout<is_test=1>(x)", 6), X)["y"], X)
    for nodes, opset in (("y = Dropout(x)", 6), ("y, m, v = BatchNormalization(x, c, c, c, c)", 9)):
        with pytest.raises(fakelowp.Unsupported, match="trains"):
            fakelowp.run(model(nodes, opset), X)


def test_a_runtime_is_given_the_users_opset_in_a_check_and_in_its_replay(monkeypatch):
    backend, opsets = real_backend("onnxruntime,isolate=false"), []
    build = backend._build
    monkeypatch.setattr(
        backend, "_build", lambda given: opsets.append(given.opset_import[0].version) or build(given)
    )
    backend._executables.clear()
    with pytest.raises(fakelowp.Mismatch) as caught:
        fakelowp.check(
            model("a = Exp(x)  y = ReduceSum<axes=[1]>(a)", 11), X, backend, "emulator:fp16", "exact"
        )
    assert set(opsets) == {11}
    assert read_dump(caught.value.dump).graph.opset == 11


def test_an_opset_that_a_runtime_or_a_type_lacks_gives_way_to_the_lowest():
    graph, _ = load_model(model("y = Relu(x)", 21))
    assert at_own_opset(graph, range(7, 21)).opset_import[0].version == 18
    graph, _ = load_model(model("y = Relu(x)", 11, ("bfloat16", "bfloat16")))
    assert at_own_opset(graph, range(7, 21)).opset_import[0].version == 18
    newest = model("y = Relu(x)", onnx.defs.onnx_opset_version())
    assert fakelowp.check(newest, X, real_backend("onnxruntime")).ok


HALVES = ("float16", "float16")


@pytest.mark.parametrize(
    ("backend", "invalid", "message"),
    [
        (
            "onnxruntime",
            model('y = Resize(x, "", grow)', 21, HALVES, grow=np.float16([1, 1, 2, 2])),
            "Resize.*float16",
        ),
        ("onnxruntime", model("a = Relu(x)  y = Add(a, half)", 13, HALVES), r"Add 'y' reads 'a' \(float16\)"),
        ("torch,isolate=false", model("y = MatMul(x, m)", 13, HALVES, m=np.ones((6, 2), f32)), "MatMul"),
    ],
)
def test_an_invalid_model_is_not_the_runtimes_fault(backend, invalid, message):
    with pytest.raises(fakelowp.Error, match=f"the model is invalid: .*{message}") as caught:
        fakelowp.check(invalid, X, real_backend(backend))
    assert type(caught.value) is fakelowp.Error
    assert fakelowp.check(invalid, X, "emulator:fp16").ok


def test_run_names_an_invalid_model_too():
    with pytest.raises(fakelowp.Error, match="the model is invalid: Add"):
        fakelowp.run(model("y = Add(x, c)", 13), X, real_backend("onnxruntime"))


@pytest.mark.parametrize("backend", ["onnxruntime", "onnxruntime,format=bf16,isolate=false"])
def test_a_refusal_has_the_runtimes_own_words(backend):
    valid = model("y = Mish(x)", 22, ("bfloat16", "bfloat16"))
    with pytest.raises(fakelowp.Unsupported, match=r"does not support Mish.*\[ONNXRuntimeError\]"):
        fakelowp.check(valid, X, real_backend(backend))
