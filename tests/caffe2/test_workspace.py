import numpy as np
import pytest

import fakelowp
from fakelowp.caffe2 import caffe2_pb2, core, workspace
from fakelowp.frontends.caffe2 import flags
from fakelowp.graph import TensorType
from fakelowp.graph.custom import CUSTOM_OPERATORS
from tests.caffe2.nets import feed, floats, net, op, result, types


def test_blobs_are_copied_in_and_out():
    x = floats(3, 4).T
    feed(X=x)
    before = x.copy()
    x[:] = 0
    workspace.FetchBlob("X")[:] = 0
    assert np.array_equal(workspace.blobs["X"], before)
    assert (workspace.HasBlob("X"), workspace.HasBlob("Y"), workspace.Blobs()) == (True, False, ["X"])


def test_workspaces_are_separate():
    feed(X=floats(1))
    with workspace.WorkspaceGuard("another"):
        assert (workspace.CurrentWorkspace(), workspace.Blobs()) == ("another", [])
    assert workspace.Blobs() == ["X"]
    with pytest.raises(RuntimeError, match="did you mean 'another'"):
        workspace.SwitchWorkspace("anther")


def test_a_net_is_built_with_methods_and_run_by_name():
    model = core.Net("chain")
    with core.NameScope("layer"):
        y = model.Relu("X").Add(model.Const([1.0, 2.0]), "Y")
    model.AddExternalOutput(y)
    assert (y, y.GetUnscopedName(), model.external_inputs) == ("layer/Y", "Y", ["layer/X"])
    assert types(model.Proto()) == ["Relu", "GivenTensorFill", "Add"]
    workspace.FeedBlob("layer/X", np.float32([-5, 5]))
    workspace.CreateNet(model)
    model.Proto().op[2].type = "Mul"
    workspace.RunNet(model.Name())
    assert workspace.FetchBlob(y).tolist() == [1, 7]
    assert len({model.Name(), core.Net("chain").Name(), model.Clone("chain").Name()}) == 3


def test_arguments_take_numpy_values():
    made = core.CreateOperator(
        "A", "x", [], i=np.int8(3), f=np.float32(0.5), t=True, s="é", fs=np.ones((1, 2)), n=None
    )
    values = {each.name: each.ListFields()[1] for each in made.arg}
    assert {name: (field.name, value) for name, (field, value) in values.items()} == {
        "i": ("i", 3),
        "f": ("f", 0.5),
        "t": ("i", 1),
        "s": ("s", "é".encode()),
        "fs": ("floats", [1, 1]),
    }
    made.arg[0].i = False
    assert made.arg[0].i == 0


def test_operators_run_in_place_and_repeatedly():
    feed(X=np.float32([2]))
    workspace.CreateNet(net("SqrFakeFp16 X -> X"))
    workspace.RunNet("net", 3)
    workspace.RunOperatorsOnce([op("AddFakeFp16 X X -> X").SerializeToString()])
    assert workspace.FetchBlob("X") == 512


def test_predictor():
    init = net(op("ConstantFill -> W", shape=[2], value=3.0))
    predict = net("Mul X W -> Y")
    predict.external_input.extend(["X", "W"])
    predictor = workspace.Predictor(init.SerializeToString(), predict)
    assert predictor.run([np.float32([1, 2])])[0].tolist() == [3, 6]
    assert workspace.Blobs() == []
    with pytest.raises(RuntimeError, match="3 inputs were given, but the net has 2"):
        predictor.run([np.float32([1, 2])] * 3)


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (op("Fp16FCAcc32NPI X X X -> Y"), "did you mean 'Fp16FCAcc32NNPI'"),
        (op("Relu x -> Y"), "unknown blob 'x' in the inputs of Relu; did you mean 'X'"),
        (op("FC X X -> Y"), "has 2 inputs, but the operator is X W b -> Y"),
        (op("FC X X row -> Y"), r"'X' has the shape \[2, 3\].*call for \[3, 3\]"),
        (op("BatchMatMul X X -> Y"), "cannot be multiplied"),
        (op("Add X row -> Y", broadcast=1, axis=0), "do not broadcast"),
        (op("SumFakeFp16 X row -> Y"), "must have one shape"),
        (op("ReluFakeFp16 wide -> Y"), "float64"),
        (op("SpatialBN X row row row row -> Y"), "is_test must be 1"),
        (op("Softmax X -> Y", axis=0.5), "'axis' must be a whole number"),
        (op("Int8Dequantize X -> Y"), "must be an Int8 blob"),
        (op("Int8Relu q -> Y", Y_scale=2.0), "Y_scale is 2.0, but must be that of the input, 0.5"),
        (op("GivenTensorFill -> Y", shape=[3], values=[1.0]), r"1 values for the shape \[3\]"),
        (op("ConstantFill -> Y", shape=[2**20, 2**20]), "limit"),
    ],
)
def test_bad_operators_are_named(operator, message):
    feed(X=floats(2, 3), row=floats(3), wide=np.ones(2), q=workspace.Int8Tensor(np.uint8([1]), 0.5, 0))
    with pytest.raises(fakelowp.Error, match=message) as caught:
        workspace.RunOperatorOnce(operator)
    assert isinstance(caught.value, RuntimeError)


def test_misuse_is_named():
    feed(X=floats(1))
    workspace.CreateNet(net("Relu X -> Y"))
    with pytest.raises(fakelowp.Error, match="'Y' has no value yet"):
        workspace.FetchBlob("Y")
    with pytest.raises(fakelowp.Error, match="overwrite=True"):
        workspace.CreateNet(net("Relu X -> Y"))
    with pytest.raises(fakelowp.Error, match="did you mean 'net'"):
        workspace.RunNet("nett")
    with pytest.raises(fakelowp.Error, match="FetchBlob"):
        workspace.FetchInt8Blob("X")
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        core.Net("n").Rellu("X")


@pytest.mark.parametrize(
    ("words", "expected"),
    [("=0", False), ("=False", False), (" 0", False), ("", True), (" --v -3 --glow_dump_graph=true", True)],
)
def test_flags_are_spelt_as_gflags_has_them(words, expected):
    workspace.GlobalInit(["caffe2", "--noglow_global_fp16_constants", *f"--glow_clip_fp16{words}".split()])
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=-3"])
    assert (flags.is_on("glow_clip_fp16"), flags.is_on("glow_global_fp16_constants")) == (expected, False)


@pytest.mark.parametrize("flag", ["--glow_global_fp61=1", "--global_fp16", "--glow_global_fp16=maybe"])
def test_a_misspelt_flag_is_refused(flag):
    with pytest.raises(fakelowp.Error, match="glow_global_fp16"):
        workspace.GlobalInit(["caffe2", flag])


def test_random_fills_follow_their_seed_and_scale():
    def drawn(**arguments):
        workspace.RunOperatorOnce(core.CreateOperator("XavierFill", [], "W", shape=[50, 300], **arguments))
        return workspace.FetchBlob("W")

    assert np.array_equal(
        drawn(random_seed=7), drawn(device_option=core.DeviceOption(caffe2_pb2.CPU, random_seed=7))
    )
    assert not np.array_equal(drawn(), drawn())
    assert 0.099 < np.abs(drawn()).max() <= 0.1


def test_the_unpublished_operators_are_as_documented():
    x, lengths = floats(9, 4), np.int32([4, 0, 5])
    y = result(net("LengthsSumFakeFp16 X L -> Y"), X=x, L=lengths, I=np.arange(9))
    assert np.array_equal(y, result(net("SparseLengthsSumFakeFP16AccFP16 X I L -> Y")))

    feed(W=floats(5, 4), b=floats(5))
    layer, real = (
        op(f"{name} q P b -> r", Y_scale=0.05, Y_zero_point=128) for name in ("Int8FCFakeAcc32NNPI", "Int8FC")
    )
    real.engine = "DNNLOWP"
    before = op("Int8Quantize X -> q", Y_scale=0.03, Y_zero_point=128), "Int8FCPackWeight W -> P"
    ours, theirs = (result(net(*before, each, "Int8Dequantize r -> Y")) for each in (layer, real))
    assert np.array_equal(ours, theirs)
    assert len(np.unique(ours)) > 20


class RunningTotal:
    def infer(self, node, types):
        return [TensorType(types[0].dtype, types[0].shape)]

    def instantiate(self, node):
        totals = [0]

        def forward(x):
            totals[0] += x * node.attributes["weight"]
            return [totals[0].copy()]

        return forward


def test_a_custom_operator_keeps_its_state_in_a_created_net(monkeypatch):
    monkeypatch.setitem(CUSTOM_OPERATORS, "RunningTotal", RunningTotal())
    model = core.Net("custom")
    model.RunningTotal("X", weight=2).Relu([], "Y")
    feed(X=np.float32([1.5]))
    workspace.CreateNet(model)
    workspace.RunNet(model, 3)
    assert workspace.FetchBlob("Y") == 9
    assert fakelowp.run(model.Proto(), {"X": np.float32([1.5])}, "reference")["Y"] == 3
