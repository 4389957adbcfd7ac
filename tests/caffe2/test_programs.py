"""Programs written with brew, the test classes and the workspace behave as on real Caffe2."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fakelowp
from fakelowp.backends.registry import legacy_python
from fakelowp.caffe2 import brew, core, workspace
from fakelowp.caffe2.model_helper import ModelHelper
from fakelowp.caffe2.onnxifi import onnxifi_caffe2_net
from tests.caffe2.nets import floats, net, op, result, types
from tests.caffe2.test_old_tests import run_pytest
from tests.shared_material import require

PROGRAM = """
import numpy as np
from caffe2.python import brew, core, workspace
from caffe2.python.model_helper import ModelHelper

n = core.Net("n")
print(n.Relu("x"), n.Relu("x"), n.Split("x", 2), n.Split("x", 2))
print(n.NextName(), n.NextName("a", 1), n.Const(1.0))
with core.NameScope("s"):
    print(n.Relu("x"), n.NextScopedBlob("q"), n.NextScopedBlob("q"), n.NextBlob("z"), core.Net("n").Name())

m = ModelHelper(name="m", arg_scope={"order": "NHWC"})
with core.NameScope("s"), brew.arg_scope([brew.conv, brew.max_pool], stride=2):
    c = brew.conv(m, "x", "c", 3, 4, 3, pad=1, weight_init=("MSRAFill", {}))
    brew.max_pool(m, brew.spatial_bn(m, c, c + "_bn", 4, is_test=False), "p", kernel=2)
    brew.group_conv(m, c, "g", 4, 6, [1, 3], group=2, no_bias=True)
    brew.conv_transpose(m, c, "t", 4, 2, 2)
    for helper in (brew.instance_norm, brew.spatial_gn, brew.layer_norm, brew.elementwise_linear, brew.prelu):
        helper(m, c, helper.__name__, 4)
    last = brew.lrn(m, brew.concat(m, [c, c], "j"), "l", size=3)
    brew.dropout(m, brew.fc(m, last, "f", 8, 2), "d", is_test=1)
for each in (*m.param_init_net.Proto().op, *m.net.Proto().op):
    shown = {a.name: (a.i, list(a.ints)) for a in each.arg if a.name in ("shape", "stride", "group", "pad")}
    print(each.type, list(each.input), list(each.output), sorted(shown.items()))
print(m.params, m.weights, m.biases, m.GetComputedParams())

workspace.FeedBlob("a", np.float32([1, 2]))
for step in (("Alias", "a", "b"), ("Negative", "a", "a"), ("Sqr", "b", "b")):
    workspace.RunOperatorOnce(core.CreateOperator(*step))
    print(workspace.FetchBlob("a").tolist(), workspace.FetchBlob("b").tolist())
for size in (2, 5):
    workspace.FeedBlob("a", np.ones(size, np.float32) * size)
    print(workspace.FetchBlob("b").tolist())

def fill():
    workspace.ResetWorkspace()
    workspace.RunOperatorOnce(core.CreateOperator("UniformFill", [], "u", shape=[4]))
    return workspace.FetchBlob("u").tolist()
print(fill() == fill())
"""


def test_a_program_prints_what_it_prints_on_real_caffe2():
    require(legacy_python().is_file(), "needs scripts/legacy-env")
    ours, real = (
        subprocess.run([python, "-c", start + PROGRAM], capture_output=True, text=True, check=True).stdout
        for python, start in (
            (sys.executable, "import fakelowp.caffe2 as c; c.install()"),
            (legacy_python(), ""),
        )
    )
    assert ours.splitlines() == real[real.index("n/Relu") :].splitlines()


def test_an_alias_in_a_model_sees_what_is_done_in_place():
    model = net("Alias X -> Y", "Negative X -> X")
    assert_array_equal(fakelowp.run(model, {"X": np.float32([1, 2])})["Y"], [-1, -2])


def resnet():
    model = ModelHelper(name="resnet")

    def layer(x, name, channels, filters, kernel, stride=1):
        x = brew.conv(model, x, name, channels, filters, kernel, stride=stride, pad=kernel // 2, no_bias=True)
        return brew.spatial_bn(model, x, x + "_bn", filters, init_bias=0.1, is_test=True)

    x = brew.max_pool(
        model, brew.relu(model, layer("data", "stem", 3, 8, 7, 2), "r"), "p", kernel=3, stride=2
    )
    for name, channels, filters, stride in (("a", 8, 8, 1), ("b", 8, 16, 2)):
        y = layer(x, f"{name}1", channels, filters, 3, stride)
        y = layer(brew.relu(model, y, y), f"{name}2", filters, filters, 3)
        y = brew.sum(
            model, [y, x if stride == 1 else layer(x, f"{name}3", channels, filters, 1, stride)], name
        )
        x = brew.relu(model, y, y)
    x = brew.fc(model, brew.average_pool(model, x, "mean", global_pooling=True), "logits", 16, 10)
    model.net.AddExternalOutput(brew.softmax(model, x, "Y"))
    return model


@pytest.mark.parametrize("profile", ["nnpi", "glow"])
def test_a_resnet_from_brew_is_offloaded_whole(profile, monkeypatch):
    monkeypatch.setenv("FAKELOWP_BACKEND", f"emulator:{profile}")
    workspace.GlobalInit(["caffe2", "--glow_global_fp16=1"])
    model, data = resnet(), floats(2, 3, 32, 32)
    workspace.RunNetOnce(model.param_init_net)
    offloaded = onnxifi_caffe2_net(model.Proto(), {"data": data.shape}, use_onnx=False)
    assert types(offloaded) == ["Onnxifi"]
    narrow, wide = result(offloaded, data=data), result(model.net)
    assert_allclose(narrow, wide, rtol=0.02)
    assert not np.array_equal(narrow, wide)


OPERATOR_TEST = """
import numpy as np
from hypothesis import given, settings
from caffe2.python import core, test_util
import caffe2.python.hypothesis_test_util as hu
from ._utils import relu

few = settings(max_examples=5, database=None)
op = core.CreateOperator("Relu", "X", "Y")

class Test(hu.HypothesisTestCase):
    @few
    @given(X=hu.tensor(), **hu.gcs)
    def test_forward_and_gradient(self, X, gc, dc):
        self.assertGradientChecks(gc, op, [X], 0, [0])
        self.assertReferenceChecks(gc, op, [X], relu, ensure_outputs_are_inferred=True)
        self.assertDeviceChecks(dc, op, [X], [0])

    @few
    @given(given=hu.sparse_lengths_tensor(), **hu.gcs)
    def test_embedding(self, given, gc, dc):
        def sums(data, indices, lengths):
            return [[part.sum(0) for part in np.split(data[indices], np.cumsum(lengths)[:-1])]]
        self.assertReferenceChecks(gc, core.CreateOperator("SparseLengthsSum", list("DIL"), "Y"), given, sums)

    def test_own_workspace(self):
        self.ws.create_blob("X").feed(x := test_util.rand_array(3))
        self.ws.run(op)
        np.testing.assert_array_equal(self.ws.blobs["Y"].fetch(), *relu(x))

    def test_wrong(self):
        self.assertReferenceChecks(hu.cpu_do, op, [np.float32([-1])], lambda x: [x])

    def test_gradient_alone(self):
        self.assertGradientChecks(hu.cpu_do, op, [np.float32([1])], 0, [0])

    def test_gradient_operator(self):
        self.assertDeviceChecks([], core.CreateOperator("ReluGradient", "X", "Y"), [np.float32([1])], [0])
"""


def test_operator_tests_run_inside_a_checkout_and_skip_their_gradients(tmp_path):
    folder = tmp_path / "caffe2/python/operator_test"
    folder.mkdir(parents=True)
    for package in (folder, *folder.parents[:2]):
        (package / "__init__.py").touch()
    (folder / "conftest.py").write_text("import caffe2.python.serialized_test.serialized_test_util")
    (folder / "_utils.py").write_text("def relu(x): return [x.clip(0)]")
    (folder / "relu_test.py").write_text(OPERATOR_TEST)
    printed = run_pytest("--fakelowp-caffe2", "-rfs", folder).stdout
    assert "1 failed, 3 passed, 2 skipped" in printed, printed
    assert "::test_wrong" in printed
    assert "ReluGradient computes gradients" in printed


def test_two_operators_that_only_glow_has():
    fill = op("GivenTensorFp16Fill -> W", shape=[1, 2], values=[0.1, 2.0])
    feeds = {"X": np.float32([[1, 1], [3, 0]]), "b": np.float32([0]), "marks": np.int32([0, 1, 0, 7])}
    model = net("FbFCPacked X W b -> H", "FillExamplesWithIndicator H marks -> Y")
    y = fakelowp.run(model, feeds, "emulator:fp32", init_net=net(fill, outputs=""))["Y"]
    tenth = np.float32(np.float16(0.1))
    assert_array_equal(y.ravel(), [0, tenth + 2, 0, 3 * tenth])


def test_sparse_features_of_changing_sizes_run_in_one_compiled_model():
    model = net("GatherRanges X ranges -> rows lengths", "SparseLengthsSum table rows lengths -> Y")
    compiled, table = fakelowp.compile(model, "emulator:fp32"), np.float32([[1], [10], [100]])
    for ranges, sums in (([0, 1, 1, 2], [100, 11]), ([0, 3, 0, 0], [111, 0]), ([1, 1, 0, 1], [1, 100])):
        feeds = {"X": np.int64([2, 0, 1]), "ranges": np.int32(ranges).reshape(2, 1, 2), "table": table}
        assert compiled(feeds)["Y"].ravel().tolist() == sums


@pytest.mark.parametrize(
    ("typed", "meant"), [("DotProdcut", "DotProduct"), ("Dropconnect", ""), ("LSTMUnit", "")]
)
def test_only_a_likely_slip_gets_a_suggestion(typed, meant):
    with pytest.raises(AttributeError, match=f"did you mean '{meant}'" if meant else "docs/caffe2.md lists"):
        getattr(core.Net("net"), typed)
