"""Weights too large for a protobuf. The limit is lowered, so that small ones take the same path."""

import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.backends.registry import find_entry
from fakelowp.checking import examine, make_dump, replay
from fakelowp.checking.replaying import reproduced
from fakelowp.dumps import read_dump, write_dump
from fakelowp.graph import Graph, Node, TensorType, export

X = np.full(2000, 2.0**-20, np.float32)
WEIGHTS = {"v": np.arange(2000, dtype=np.float32), "w": np.full(2000, 3, np.float32), "s": np.int64([40, 50])}
NODES = (
    Node("Mul", ("x", "v"), ("a",), name="a"),
    Node("Div", ("a", "w"), ("b",), name="b"),
    Node("Reshape", ("b", "s"), ("y",), name="y"),
)
GRAPH = Graph(NODES, {"x": TensorType.of(X)}, ("y",), WEIGHTS)


@pytest.fixture(autouse=True)
def small_protobufs(monkeypatch):
    serialize = onnx.ModelProto.SerializeToString

    def limited(model):
        data = serialize(model)
        assert len(data) < 4000, "too large for a protobuf"
        return data

    monkeypatch.setattr(export, "MAX_INLINE_BYTES", 4000)
    monkeypatch.setattr("fakelowp.backends.compilers.base._CACHED_MODEL_BYTES", 1000)
    monkeypatch.setattr(onnx.ModelProto, "SerializeToString", limited)


@pytest.mark.parametrize("backend", ["onnxruntime", "tvm", "iree"])
def test_they_reach_a_compiler(backend):
    if lack := find_entry(backend).lack():
        pytest.skip(lack)
    y = fakelowp.run(GRAPH, {"x": X}, f"{backend},isolate=false")["y"]
    np.testing.assert_allclose(y, (X * WEIGHTS["v"] / 3).reshape(40, 50), rtol=1e-6)


@pytest.fixture
def folder(tmp_path):
    finding = examine(GRAPH, {"x": X}, "emulator:nnpi,subnormals=flush", "reference:nnpi")
    return write_dump(make_dump(finding, explain=False), tmp_path).rename(tmp_path / "moved")


def test_their_dump_replays(folder):
    dump = read_dump(folder)
    np.testing.assert_equal(dump.graph.constants, WEIGHTS)
    assert reproduced(replay(dump), dump)


def test_damage_to_them_is_noticed(folder):
    weights = folder / "model.onnx.data"
    weights.write_bytes(b"\1" + weights.read_bytes()[1:])
    with pytest.raises(fakelowp.Error, match="data is not the file that was written"):
        read_dump(folder)
    weights.unlink()
    with pytest.raises(fakelowp.Error, match=r"cannot read .*model\.onnx\.data"):
        read_dump(folder)
