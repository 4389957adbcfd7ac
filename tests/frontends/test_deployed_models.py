"""Models as people ship them: quantised, fused by ONNX Runtime, or with control flow and noise."""

import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.scanning.measures import relative_error
from tests.frontends.onnx_builders import onnx_runtime
from tests.real_models import DEPLOYED
from tests.scanning.test_real_models import real_model


def with_the_runtimes_codes(model, feeds):
    """Makes each tensor of codes an output, and has its readers read ONNX Runtime's.

    One code that falls the other way at a tie would otherwise grow into a difference of several percent.
    """
    quantisers = [node for node in model.graph.node if node.op_type.endswith("QuantizeLinear")]
    names = [name for node in quantisers for name in node.output[::2]]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    want = onnx_runtime(model, feeds)
    for node in model.graph.node:
        node.input[:] = [f"{name}/given" if name in names else name for name in node.input]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(want[name], f"{name}/given") for name in names
    )
    return want


@pytest.mark.parametrize("name", DEPLOYED)
def test_it_matches_onnx_runtime(name):
    path, feeds = real_model(name)
    want = with_the_runtimes_codes(model := onnx.load(path), feeds)
    for output, got in fakelowp.run(model, feeds, "emulator:fp32").items():
        assert got.shape == want[output].shape
        if got.dtype.kind == "f":
            assert relative_error(got, want[output]) < 1e-4
        else:
            apart = np.abs(got.astype(int) - want[output])
            assert apart.max() <= 1 and apart.sum() <= 1 + apart.size / 1000


@pytest.mark.parametrize(
    "name", [name for name in DEPLOYED if name not in ("piper", "minilm-qdq")]
)  # too slow
def test_it_can_be_scanned(name):
    assert not fakelowp.scan(*real_model(name), "h100").to_json()["not_emulated"]
