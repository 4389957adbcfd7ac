"""A test in FakeLowP's style: FC through Onnxifi must give the bits of its fake fp16 twin.

It uses Caffe2's API alone. Run it with `pytest --fakelowp-caffe2 examples/test_fc_fp16.py`.
"""

import numpy as np
from caffe2.python import core, workspace
from caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from hypothesis import given, settings
from hypothesis import strategies as st

workspace.GlobalInit(["caffe2", "--glow_global_fp16=1"])


def layer(operator):
    net = core.Net("layer")
    net.AddExternalOutput(getattr(net, operator)(["X", "W", "b"], "Y"))
    return net.Proto()


@settings(max_examples=10, deadline=None)
@given(seed=st.integers(0, 65535), terms=st.integers(1, 300))
def test_fc(seed, terms):
    rng = np.random.default_rng(seed)
    workspace.ResetWorkspace()
    workspace.FeedBlob("W", rng.standard_normal((8, terms), np.float32))
    workspace.FeedBlob("b", rng.standard_normal(8, np.float32))
    lowered = onnxifi_caffe2_net(layer("FC"), {"X": (4, terms)})
    assert [op.type for op in lowered.op] == ["Onnxifi"]

    workspace.FeedBlob("X", rng.standard_normal((4, terms), np.float32))
    workspace.RunNetOnce(lowered)
    on_device = workspace.FetchBlob("Y")
    workspace.RunNetOnce(layer("Fp16FCAcc32NNPI"))
    np.testing.assert_array_equal(on_device, workspace.FetchBlob("Y"))
