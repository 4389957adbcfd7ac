import numpy as np
import pytest

import fakelowp
from fakelowp.caffe2 import caffe2_pb2, workspace
from fakelowp.caffe2.offloading.backend import chosen_backend
from fakelowp.caffe2.offloading.debugging import MOST_CALLS_KEPT
from fakelowp.caffe2.onnxifi import onnxifi_caffe2_net
from fakelowp.caffe2.transform import fakeFp16Transform
from tests.backends.real import real_backend
from tests.caffe2.nets import feed, floats, net, op, result, types

FP16 = ["caffe2", "--glow_global_fp16=1"]
QUANTIZE = op("Int8Quantize t -> q", Y_scale=0.013, Y_zero_point=120)


def half(x):
    return np.float32(np.float16(x))


@pytest.mark.parametrize(
    "ops",
    [
        ["FC X W b -> t", "Relu t -> u", "Sigmoid u -> Y"],
        ["LayerNorm X -> t m s", "Mul t b -> u", "Add b u -> Y"],
        ["LayerNorm X -> t m s", QUANTIZE, "Int8Dequantize q -> Y"],
        ["Tanh X -> t", QUANTIZE, "Int8Dequantize q -> Y"],
        ["Relu X -> t", QUANTIZE, "Int8Dequantize q -> u", "Swish u -> t", QUANTIZE, "Int8Dequantize q -> Y"],
    ],
)
def test_an_offloaded_net_equals_its_rewriting_to_fake_operators(ops):
    workspace.GlobalInit([*FP16, "--fake_fp16_conversion_use_nnpi"])
    feed(W=floats(40, 40), b=floats(40))
    plain, x = net(*ops), floats(64, 40)
    lowered = onnxifi_caffe2_net(plain, {"X": x.shape})
    single = onnxifi_caffe2_net(plain, {"X": x.shape}, block_list=range(len(ops)))
    assert types(lowered) == ["Onnxifi"]
    assert fakelowp.compare(result(lowered, X=x), result(fakeFp16Transform(single))).ok
    assert not np.array_equal(result(lowered), result(plain))


def test_fake_operators_stay_on_the_reference():
    lowered = onnxifi_caffe2_net(net("Relu X -> t", "SqrFakeFp16 t -> Y"), {"X": [2]})
    assert types(lowered) == ["Onnxifi", "SqrFakeFp16"]


def test_weights_are_read_when_the_net_is_created():
    feed(B=np.float32([1]))
    lowered = onnxifi_caffe2_net(net("Add X B -> Y"), {"X": [1]})
    feed(B=np.float32([2]), X=np.float32([0]))
    workspace.CreateNet(lowered)
    feed(B=np.float32([3]))
    workspace.RunNet(lowered)
    assert workspace.FetchBlob("Y") == 2


@pytest.mark.parametrize(("adjust", "rows"), [(True, 2), (False, 5)])
def test_embeddings_are_sized_by_the_bounds(adjust, rows):
    feed(D=np.float32([[1, 2], [10, 20]]))
    plain = net("SparseLengthsWeightedSum D w I L -> Y")
    lowered = onnxifi_caffe2_net(plain, {}, max_batch_size=5, max_seq_size=2, adjust_batch=adjust)
    y = result(lowered, w=np.float32([1, 2, 3]), I=np.int32([0, 1, 1]), L=np.int32([2, 1]))
    assert y.tolist() == [[21, 42], [30, 60], [0, 0], [0, 0], [0, 0]][:rows]
    with pytest.raises(fakelowp.Error, match="index"):
        result(lowered, I=np.int64([0, 1, 2]))
    with pytest.raises(fakelowp.Error, match="lengths"):
        result(lowered, I=np.int64([0, 1, 1]), L=np.int32([2, 2]))


def test_only_outputs_that_follow_the_batch_are_trimmed():
    lowered = onnxifi_caffe2_net(
        net("Transpose X -> Y", "Relu B -> Z", outputs="Y Z"), {"X": [4, 4], "B": [4]}
    )
    assert result(lowered, X=floats(3, 4), B=floats(4)).shape == (4, 3)
    assert workspace.FetchBlob("Z").shape == (4,)


def test_an_input_may_differ_from_its_hint_by_axes_of_one_only():
    lowered = onnxifi_caffe2_net(net("Relu X -> Y"), {"X": (4, 6)})
    assert result(lowered, X=floats(1, 4, 6)).shape == (4, 6)
    with pytest.raises(fakelowp.Error, match=r"'X' has the shape \[6, 4\].*\[4, 6\]"):
        result(lowered, X=floats(6, 4))


def test_an_int8_blob_crosses_into_an_onnxifi_operator_with_its_current_scale():
    lowered = onnxifi_caffe2_net(net("Int8Dequantize q -> Y"), {"q": [3]})
    feed(q=workspace.Int8Tensor(np.uint8([4, 8]), 0.5, 2))
    workspace.CreateNet(lowered)
    for scale in (0.5, 2.0):
        feed(q=workspace.Int8Tensor(np.uint8([4, 8]), scale, 2))
        workspace.RunNet(lowered)
        assert workspace.FetchBlob("Y").tolist() == [2 * scale, 6 * scale]


def test_a_shape_may_come_from_a_native_operator():
    plain = net("Shape Z -> s", "Reshape X s -> Y old")
    lowered = onnxifi_caffe2_net(plain, {"X": [6], "Z": [2, 3]}, block_list=[0])
    assert types(lowered) == ["Shape", "Onnxifi"]
    assert result(lowered, X=floats(6), Z=floats(2, 3)).shape == (2, 3)


def test_an_overwritten_input_is_read_before_it_is_lost():
    plain = net("Relu Z -> z", "Sin z -> s", "Add X s -> Y", "Sqr X -> X", outputs="X Y")
    lowered = onnxifi_caffe2_net(plain, {"X": [1], "Z": [1]}, block_list=[1])
    assert result(lowered, X=np.float32([3]), Z=np.float32([0])) == 3
    assert workspace.FetchBlob("X") == 9


def test_names_are_kept_on_request_and_for_a_net_without_outputs():
    plain = net("Relu X -> a", "Sqr a -> Y", outputs="")
    assert onnxifi_caffe2_net(plain, {"X": [1]}, block_list=[0]).op[0].output == ["a_0"]
    lowered = onnxifi_caffe2_net(plain, {"X": [1]}, block_list=[0], net_ssa_rewritten=True)
    assert result(lowered, "a", X=np.float32([3])) == 3
    assert workspace.FetchBlob("Y") == 9


def test_hints_may_be_a_message_with_types():
    hints = caffe2_pb2.TensorBoundShapes()
    shape = hints.shapes.add(name="X").shape
    shape.dims.append(2)
    shape.data_type = caffe2_pb2.TensorProto.INT32
    feed(B=np.int32([70000, 1]))
    assert result(onnxifi_caffe2_net(net("Add X B -> Y"), hints), X=np.int32([1, 2])).tolist() == [70001, 3]


def test_merged_inputs_are_still_computed_in_half():
    x, z = floats(4, 3), floats(4, 3, seed=1)
    hints = {"X": x.shape, "Z": z.shape}
    lowered = onnxifi_caffe2_net(
        net("Mul X Z -> Y"), hints, max_batch_size=4, merge_fp32_inputs_into_fp16=True
    )
    assert np.array_equal(result(lowered, X=x[:3], Z=z[:3]), half(half(x) * half(z))[:3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_batch_size": 3}, "max_batch_size, 3, must divide"),
        ({"max_batch_size": 0}, "must be positive"),
        ({"block_list": [1]}, "position 1"),
        ({"weight_names": ["B"], "input_shapes": {}}, "unknown weight 'B'"),
        ({"input_shapes": {"X": 4}}, "list of sizes"),
        ({"input_shapes": {"X": [4], "B": [3]}}, "do not broadcast"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fakelowp.Error, match=message):
        onnxifi_caffe2_net(net("Add X B -> Y"), **{"input_shapes": {"X": [4], "B": [4]}, **arguments})


@pytest.mark.parametrize(
    ("backend", "flags", "expected"),
    [
        ("reference:nnpi", "", np.inf),
        ("reference:nnpi", "--glow_global_fp16=1 --glow_clip_fp16", 65504),
        ("reference:nnpi", "--glow_global_fp16=0 --glow_clip_fp16", 90001),
        ("reference:nnpi,overflow=inf", "--glow_global_fp16=1 --glow_clip_fp16", np.inf),
        ("reference:nnpi,format=bf16", "--glow_global_fp16=0", 90112),
        ("reference:glow", "", 90001),
        ("reference:glow", "--glow_global_fp16 --glow_clip_fp16", 65504),
        ("reference:glow,overflow=inf", "--glow_global_fp16 --glow_clip_fp16", np.inf),
        ("exact", "--glow_global_fp16", 90001),
    ],
)
def test_flags_set_the_profile_and_explicit_knobs_win(backend, flags, expected, monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", backend)
    workspace.GlobalInit(["caffe2", *flags.split()])
    feed(W=np.float32([[300]]), b=np.float32([1]))
    y = result(onnxifi_caffe2_net(net("FC X W b -> Y"), {"X": [1, 1]}), X=np.float32([[300]]))
    assert (y.dtype, y.item()) == (np.float32, expected)


def test_without_fp16_nnpi_sums_embeddings_in_fp32():
    workspace.GlobalInit(["caffe2", "--glow_global_fp16=0"])
    result(net("FloatToFused8BitRowwiseQuantized D -> T"), "T", D=floats(9, 8))
    plain = net("SparseLengthsSumFused8BitRowwise T I L -> Y")
    y = result(onnxifi_caffe2_net(plain, {}, max_seq_size=9), I=np.arange(9), L=np.int32([9]))
    assert np.array_equal(y, result(net("SparseLengthsSumFused8BitRowwiseFakeFP32NNPI T I L -> Y")))
    assert chosen_backend().profile.format.name == "fp32"


def test_a_real_runtime_runs_onnxifi_operators_in_half(monkeypatch):
    real_backend("onnxruntime")
    monkeypatch.setenv("FAKELOWP_BACKEND", "onnxruntime")
    workspace.GlobalInit(FP16)
    plain, x = net("FC X W b -> t", "Logit t -> u", "Relu t -> Y", outputs="Y u"), floats(2, 3, 4)
    feed(W=floats(5, 12), b=floats(5))
    lowered = onnxifi_caffe2_net(plain, {"X": x.shape})
    assert types(lowered) == ["Onnxifi", "Logit"]
    y = result(lowered, X=x)
    assert np.array_equal(y, half(y))
    np.testing.assert_allclose(y, result(plain), atol=0.02)


def test_debug_keeps_each_pass_among_the_dumps_and_only_the_latest_calls(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", "reference:nnpi")
    plain = net('Tanh X" -> t', QUANTIZE, outputs="q", name="../a net")
    for _ in range(MOST_CALLS_KEPT + 2):
        onnxifi_caffe2_net(plain, {'X"': [2]}, debug=True)
    assert [path.name for path in tmp_path.iterdir()] == ["dumps"]
    folders = list((tmp_path / "dumps/onnxifi-debug").iterdir())
    assert len(folders) == MOST_CALLS_KEPT
    kept = {path.name[3:]: path.read_text() for path in folders[0].glob("0*")}
    assert kept["given.txt"].startswith('t = Tanh(X")\nq = Int8Quantize(t)  Y_scale=0.013')
    assert kept["single_assignment.txt"].startswith("t_0 = ")
    assert kept["partitioned.txt"].startswith("q = Onnxifi(")
    assert kept["onnxifi0_fuse_int8.txt"].startswith("q = TanhInt8Quantize(")
    assert r'label="X\""' in kept["given.dot"]
    assert 'op0 -> op1 [label="t"]' in kept["given.dot"]
