"""Tests written for Caffe2 run unchanged."""

import os
import subprocess
import sys

import numpy as np
import pytest

from fakelowp.caffe2.onnxifi import onnxifi_caffe2_net
from fakelowp.caffe2.test_utils import compute_ulp_error, print_test_debug_info
from fakelowp.caffe2.workspace import Int8Tensor
from tests.caffe2.nets import floats, net, result
from tests.shared_material import shared_path

DATED_TEST = """
import numpy as np
import caffe2.python.fakelowp.init_shared_libs
import caffe2.python.serialized_test.serialized_test_util as serial
from caffe2.proto import caffe2_pb2
from caffe2.python import core, utils, workspace
from caffe2.python.fakefp16_transform_lib import fakeFp16FuseOps
from hypothesis import settings

class Dated(serial.SerializedTestCase):
    @settings(deadline=None)
    def test_clamp(self):
        op = core.CreateOperator("ReluFakeFp16", "X", "Y", arg=[utils.MakeArgument("unused", 1)])
        self.assertIsInstance(op, caffe2_pb2.OperatorDef)
        workspace.FeedBlob("X", np.float32([np.Inf, np.NINF]))
        workspace.RunOperatorOnce(op)
        self.assertEqual(workspace.FetchBlob("Y").tolist(), [65504, 0])
"""


def run_pytest(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **environment}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_the_flag_bridges_numpy_and_hypothesis_and_nothing_is_shadowed_without_it(tmp_path):
    (tmp_path / "test_dated.py").write_text(DATED_TEST)
    assert "1 passed" in run_pytest("--fakelowp-caffe2").stdout
    assert "No module named 'caffe2'" in run_pytest().stdout


@pytest.mark.parametrize(("backend", "status"), [("", 0), ("emulator:nnpi,rounding=toward_zero", 1)])
def test_caffe2s_spatial_bn_test_tells_two_roundings_apart(backend, status, tmp_path):
    path = shared_path("compat/test_batchnorm_nnpi_fp16.py")
    done = run_pytest(
        "--fakelowp-caffe2", "--hypothesis-seed=0", "--rootdir=.", path, FAKELOWP_BACKEND=backend
    )
    assert done.returncode == status, done.stdout[-2000:]
    profiles = list(tmp_path.glob("dumps/debug_operator_onnxifi_bn-*/profile.toml"))
    assert ["toward_zero" in path.read_text() for path in profiles] == [True] * status


def test_debug_info_is_complete_and_loadable(tmp_path, capsys):
    result(onnxifi_caffe2_net(net("Relu X -> Y"), {"X": [2]}), X=floats(2))
    options, x = np.get_printoptions(), np.arange(3000)
    print_test_debug_info("a/b", {"earlier": 1})
    print_test_debug_info(
        "a/b", {"x": x, "q": Int8Tensor(np.uint8([7]), 0.5, 1), "note": "text", "odd": [1, [2]]}
    )
    assert np.get_printoptions() == options
    text = (tmp_path / "debug_operator_onnxifi_a_b.txt").read_text()
    assert text.startswith("x\n[   0    1")
    assert " 1500 " in text
    (folder,) = (tmp_path / "dumps").iterdir()
    with np.load(folder / "arrays.npz") as arrays:
        assert set(arrays) == {"x", "q", "q.scale", "q.zero_point"}
        assert np.array_equal(arrays["x"], x)
    assert f"fakelowp check {folder / 'model.onnx'}" in capsys.readouterr().out


def test_ulp_error_is_signed_and_in_half_steps():
    x = np.float32([0, 0, 1])
    assert compute_ulp_error("Sigmoid", x[:2], np.float32([0.5 + 2**-11, 0.5 - 2**-10])).tolist() == [1, -2]
    assert compute_ulp_error("Tanh", x[:1], np.float32([2**-24])) == 1
