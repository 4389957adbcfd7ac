import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.checking import compiled_model
from fakelowp.frontends import loading
from fakelowp.graph import Graph, Node, TensorType

X = {"x": np.ones(2, np.float32)}


def scaling_by(factor):
    constants = {"w": np.full(2, factor, np.float32)}
    inputs = {"x": TensorType(np.dtype(np.float32), ("n",))}
    return Graph((Node("Mul", ("x", "w"), ("y",)),), inputs, ("y",), constants).to_onnx()


@pytest.fixture
def loads(monkeypatch):
    calls, read = [], loading._from_onnx
    monkeypatch.setattr(loading, "_from_onnx", lambda *arguments: calls.append(1) or read(*arguments))
    monkeypatch.setattr(compiled_model, "_kept", None)
    return calls


def test_a_loop_loads_its_model_once(loads):
    model = scaling_by(3)
    for value in (1, 2, 5):
        assert fakelowp.run(model, {"x": np.full(2, value, np.float32)})["y"].tolist() == [3 * value] * 2
    assert len(loads) == 1


def test_any_change_is_seen(loads):
    model = scaling_by(3)
    fakelowp.run(model, X)
    model.CopyFrom(scaling_by(2049))
    assert fakelowp.run(model, X)["y"][0] == 2048
    assert fakelowp.run(model, X, "emulator:fp32")["y"][0] == 2049
    assert fakelowp.run(model, {"x": np.float32([2])}, "emulator:fp32")["y"].tolist() == [4098] * 2


def test_a_file_is_kept_until_it_or_its_data_changes(loads, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    onnx.save(scaling_by(3), path, save_as_external_data=True, location="weights", size_threshold=0)
    for _ in range(2):
        fakelowp.run(path, X)
    assert len(loads) == 2, "a file that has only just been written is not trusted to stay"
    monkeypatch.setattr(compiled_model, "_SETTLED_NANOSECONDS", 0)
    for _ in range(2):
        fakelowp.run(path, X)
    assert len(loads) == 3
    (tmp_path / "weights").write_bytes(np.float32([7, 7]).tobytes())
    assert fakelowp.run(path, X)["y"][0] == 7
