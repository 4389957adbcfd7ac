"""What operators with bodies do in a narrow format. Their values in fp32 are held to oracles elsewhere."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.comparison.bound import judge
from fakelowp.frontends.onnx_model import from_onnx
from tests.backends.real import real_backend

f16, f32 = np.float16, np.float32
engines = pytest.mark.parametrize("engine", ["reference", "emulator"])


def model(text, opset=21, **constants):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g {text}'
    )
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()
    )
    return parsed


def y_of(graph, feeds, backend="emulator:fp32"):
    return fakelowp.run(graph, feeds, backend)["y"]


@engines
def test_a_quantiser_that_truncates_is_wrong(engine):
    graph = model("(float16[4] x) => (int8[4] y) { y = QuantizeLinear(x, s, z) }", s=f16(0.25), z=np.int8(0))
    x = f16([0.2, -0.2, 0.625, 0.875])
    assert y_of(graph, x, f"{engine}:fp16").tolist() == [1, -1, 2, 4]
    assert judge(from_onnx(graph), {"x": x}, {"y": np.int8([1, -1, 3, 4])})["y"].ok.all()  # a tie
    assert not judge(from_onnx(graph), {"x": x}, {"y": np.int8(x * 4)})["y"].ok[:2].any()


@pytest.mark.parametrize("backend", ["exact", "reference:bf16", "emulator:h100"])
def test_fp8_codes_saturate_whatever_the_profile(backend):
    text = "(float[4] x) => (y) { q = QuantizeLinear<output_dtype=17>(x, s)  y = DequantizeLinear(q, s) }"
    result = fakelowp.run(model(text, s=f32(2**-6)), f32([1, 2.0625, 4, 9]), backend)
    assert (result["y"].tolist(), result.cast) == ([1, 2, 4, 7], None)


@engines
def test_fp4_codes_take_a_power_of_two_for_each_block(engine):
    text = """(float[1,4] x) => (float[1,4] y) {
        s = Cast<to=24>(peak)
        q = QuantizeLinear<output_dtype=23, block_size=2>(x, s)
        y = DequantizeLinear<output_dtype=1, block_size=2>(q, s) }"""
    graph = model(text, 24, peak=f32([[0.2, 5]]))
    assert y_of(graph, f32([[0.3, 9, -21, 3]]), f"{engine}:fp16").tolist() == [[0.25, 1.5, -24, 4]]


@engines
def test_no_profile_rounds_a_scale_or_a_sum_of_codes(engine):
    bias = model("(int32[1] x) => (float[1] y) { y = DequantizeLinear(x, s) }", s=f32(2**-30))
    assert y_of(bias, np.int32([2**29]), f"{engine}:fp16") == 0.5
    product = model(
        "(uint8[1,N] x) => (int32[1] y) { y = MatMulInteger(x, w) }", w=np.full(1001, 127, np.int8)
    )
    assert y_of(product, np.full((1, 1001), 255, np.uint8), f"{engine}:fp16") == 255 * 127 * 1001


def test_onnx_runtime_gives_and_takes_codes_of_four_bits():
    graph = model(
        "(float[3] x) => (int4[3] y) { y = QuantizeLinear(x, s, z) }", s=f32(1), z=ml_dtypes.int4(1)
    )
    assert y_of(graph, f32([-20, 2, 20]), real_backend("onnxruntime")).tolist() == [-8, 3, 7]
    graph = model("(int4[3] x) => (float[3] y) { y = DequantizeLinear(x, s) }", s=f32(2))
    codes = np.array([-8, 3, 7], ml_dtypes.int4)
    assert y_of(graph, codes, real_backend("onnxruntime")).tolist() == [-16, 6, 14]


@engines
def test_boxes_whose_areas_overflow_are_not_suppressed(engine):
    text = "(float[1,2,4] b, float[1,1,2] s) => (int64[K,3] y) { y = NonMaxSuppression(b, s, most, overlap) }"
    graph = model(text, most=[10], overlap=f32([0.5]))
    feeds = {"b": f32([[[0, 0, 400, 400], [4, 4, 404, 404]]]), "s": f32([[[0.9, 0.8]]])}
    assert [len(y_of(graph, feeds, f"{engine}:{profile}")) for profile in ("h100", "fp16")] == [1, 2]


@engines
def test_a_fused_operator_has_wide_or_narrow_steps(engine):
    text = "(float16[1,1,4] x) => (float16[1,1,4] y) { y = com.microsoft.SkipLayerNormalization(x, x, g) }"
    graph, x = model(text, g=np.ones(4, f16)), f16([[[150, -150, 50, -50]]])
    np.testing.assert_allclose(y_of(graph, x, f"{engine}:h100"), x / 111.8, rtol=1e-3)
    assert not y_of(graph, x, f"{engine}:fp16").any()


def test_a_fused_scale_prevents_an_overflow():
    graph = model("(float[2] x) => (float y) { y = com.microsoft.FusedMatMul<alpha=0.125>(x, x) }")
    assert y_of(graph, f32([256, 256]), "emulator:h100") == 16384


def test_a_form_that_a_body_lacks_goes_to_the_fallback():
    text = """(uint8[1,2,2,1] x) => (y) {
        y = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z) }"""
    graph, x = model(text, s=f32(1), z=np.uint8(0)), np.uint8([0, 2, 4, 6]).reshape(1, 2, 2, 1)
    with pytest.raises(fakelowp.Unsupported, match="QLinearGlobalAveragePool"):
        y_of(graph, x)
    assert fakelowp.run(graph, x, "emulator:fp16", fallback=real_backend("onnxruntime"))["y"].item() == 3


def test_weights_are_decoded_once_for_inputs_of_any_length():
    text = "(float[N,16] x) => (y) { y = com.microsoft.MatMulNBits<K=16, N=1, block_size=16>(x, w, s) }"
    graph = from_onnx(model(text, w=np.full((1, 1, 8), 0x9A, np.uint8), s=f32([0.5])))
    program = load_backend("emulator:h100").compile(graph)
    for rows in (1, 2, 3):
        assert program({"x": np.ones((rows, 16), f32)})["y"].tolist() == [[12]] * rows
    assert len(program.plan_for(((np.dtype(f32), (1, 16)),)).steps[0].regions) == 1


def test_a_replay_follows_the_values_that_a_body_read():
    text = '(float[2] x, int64[3] i) => (y) { y = ScatterElements<reduction="add">(x, i, u) }'
    compiled = fakelowp.compile(model(text, u=f32([1, 2, 4])), "emulator:fp16")
    places = [[0, 0, 1]] * 3 + [[1, 0, 1]]
    assert [compiled((f32([0, 8]), np.int64(each)))["y"].tolist() for each in places] == [[3, 12]] * 3 + [
        [2, 13]
    ]


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomNormal<shape=[1, 4000], mean=3.0, scale=2.0>()", 3, 2),
        ("RandomNormalLike(x)", 0, 1),
        ("RandomUniform<shape=[1, 4000], high=4.0, low=-2.0>()", 1, 3**0.5),
        ("RandomUniformLike(x)", 0.5, 12**-0.5),
        ("Bernoulli(x)", 0.25, 3**0.5 / 4),
        ("Multinomial<sample_size=4000>(odds)", 1.5, 0.45**0.5),
    ],
)
def test_noise_has_its_distribution_and_is_the_same_in_every_run(call, mean, deviation):
    graph = model(f"(float[1,4000] x) => (y, z) {{ y = {call}  z = {call} }}", odds=np.log(f32([[1, 3, 6]])))
    x = np.full((1, 4000), 0.25, f32)
    y, z = fakelowp.run(graph, x, "reference:fp32").values()
    assert abs(y.mean() - mean) < deviation / 16 and abs(y.std() / deviation - 1) < 0.05
    assert abs(np.corrcoef(y, z)[0, 1]) < 0.06
    np.testing.assert_array_equal(y_of(graph, x), y, strict=True)
    np.testing.assert_allclose(y_of(graph, x, "emulator:h100"), y, 2**-11, 2**-25)


def test_a_runtime_is_not_blamed_for_its_own_noise():
    graph = model("(float[4] x) => (float[4] y) { y = RandomNormalLike<seed=1.0>(x) }")
    with pytest.raises(fakelowp.Error, match="draws at random"):
        fakelowp.check(graph, np.ones(4, f32), real_backend("onnxruntime"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("QuantizeLinear(x, three)", r"must have shape \[2\], not \[3\]"),
        ("LSTM<hidden_size=3>(x, x, x)", r"recurrent weights must have shape \[1, 12, 3\]"),
        ('GRU<direction="up">(x, x, x)', "unknown direction 'up'"),
        ("RandomNormal<shape=[100000, 100000]>()", "the limit is"),
        ("STFT(x, nine, three)", "has no frames of 3"),
        ("NonMaxSuppression(x, x)", "do not suit scores"),
        ("com.microsoft.BiasGelu(x)", "BiasGelu 'y' cannot run"),
    ],
)
def test_bad_inputs_are_named(call, message):
    graph = model(f"(float[2,2,2] x) => (y) {{ y = {call} }}", three=f32([1, 2, 3]), nine=np.int64(9))
    with pytest.raises(fakelowp.Error, match=message):
        y_of(graph, np.ones((2, 2, 2), f32))


def test_stft_takes_a_real_signal_without_its_last_axis():
    graph = model("(float[2,16] x) => (y) { y = STFT(x, hop, w) }", hop=np.array(4), w=f32(np.hanning(8)))
    x = np.random.default_rng(0).standard_normal((2, 16), f32)
    real_backend("onnxruntime")
    np.testing.assert_allclose(y_of(graph, x), y_of(graph, x, "onnxruntime"), atol=1e-5, strict=True)
