import pytest

from fakelowp.caffe2 import workspace
from fakelowp.caffe2.transform import fake_types, fakeFp16FuseOps, fakeFp16Transform
from fakelowp.frontends.caffe2.arguments import Arguments
from fakelowp.frontends.caffe2.operators import PLAIN
from fakelowp.frontends.caffe2.operators.fakes import FAKES
from tests.caffe2.nets import net, op, types

NORM, FAKE_NORM = "LayerNorm X -> t m s", "LayerNormFakeFP16NNPI"
UNFUSED = [FAKE_NORM, "MulFakeFp16", "AddFakeFp16"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "Fp16FCAcc32NNPI BatchMatMulFP16Acc32Fake SigmoidFakeFp16"),
        ("--fake_fp16_conversion_use_fp16_acc", "Fp16FCAcc16NNPI BatchMatMulFP16Acc16Fake SigmoidFakeFp16"),
        ("--fake_fp16_conversion_use_nnpi", "Fp16FCAcc32NNPI BatchMatMulFP16Acc32Fake SigmoidFakeFp16NNPI"),
        ("--onnxifi_blacklist=0,7-8", "FC MatMul SigmoidFakeFp16"),
        ("--onnxifi_blacklist_ops=FC,Sigmoid", "FC BatchMatMulFP16Acc32Fake Sigmoid"),
    ],
)
def test_flags_choose_the_fake_operators(flags, expected):
    workspace.GlobalInit(flags.split())
    plain = net(op("FC X W b -> t", net_pos=0), op("MatMul t t -> u", net_pos=8), "Sigmoid u -> Y")
    assert types(fakeFp16Transform(plain)) == expected.split()
    assert types(plain) == ["FC", "MatMul", "Sigmoid"]
    assert fake_types().keys() <= PLAIN.keys()
    assert set(fake_types().values()) <= FAKES.keys()


def test_everything_up_to_the_last_clip_is_left():
    plain = net("Relu X -> a", "Clip a -> b", "Relu b -> c", "Clip c -> d", "Relu d -> Y")
    assert types(fakeFp16Transform(plain)) == ["Relu", "Clip", "Relu", "Clip", "ReluFakeFp16"]


def test_a_layer_norm_takes_gamma_and_beta_from_either_side_and_then_no_quantiser():
    fused = fakeFp16Transform(net(NORM, "Mul g t -> u", "Add u b -> v", "Int8Quantize v -> Y"))
    assert types(fused) == [FAKE_NORM, "Int8QuantizeNNPI"]
    assert (fused.op[0].input, fused.op[0].output) == (["X", "g", "b"], ["v", "m", "s"])


@pytest.mark.parametrize(
    "plain",
    [
        net(NORM, "Mul t g -> u", "Add u b -> Y", outputs="Y t"),
        net(NORM, "Mul t g -> u", "Add u t -> Y"),
        net(NORM, "Mul t s -> u", "Add u m -> Y"),
        net(NORM, op("Mul t g -> u", broadcast=1, axis=0), "Add u b -> Y"),
        net(NORM, "Copy h -> g", "Mul t g -> u", "Add u b -> Y"),
    ],
)
def test_a_fusion_that_would_change_the_meaning_is_left(plain):
    assert [name for name in types(fakeFp16Transform(plain)) if name != "Copy"] == UNFUSED


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        (["Int8DequantizeNNPI X -> d", "SwishFakeFp16NNPI d -> t"], "SwishFakeInt8NNPI"),
        (["TanhFakeFp16NNPI X -> t"], "TanhQuantFakeFp16NNPI"),
        ([f"{FAKE_NORM} X -> t m s"], "LayerNormInt8QuantizeFakeNNPI"),
    ],
)
def test_quantisers_are_fused(ops, expected):
    (fused,) = fakeFp16FuseOps(net(*ops, op("Int8QuantizeNNPI t -> Y", Y_scale=0.5))).op
    assert (fused.type, fused.input, fused.output[0]) == (expected, ["X"], "Y")
    assert Arguments(fused).as_attributes() == {"Y_scale": 0.5, "Y_zero_point": -1}
    assert len(fakeFp16FuseOps(net(*ops)).op) == len(ops)
