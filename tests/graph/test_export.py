import ml_dtypes
import numpy as np
import onnx
import pytest

import fakelowp
from fakelowp.frontends.onnx_model import from_onnx, read_onnx
from fakelowp.graph import Graph, Node, TensorType, export
from fakelowp.graph.model import single_node

X = np.ones((1, 2, 4, 4), np.float32)


def test_export_loses_nothing():
    nodes = (
        Node("Logit", ("x",), ("a",), {"epsilon": 0.25}, "first", pinned="nnpi,fma=false", module="m.0"),
        Node("Mine", ("a", "", "w"), ("y",), {"n": (), "s": "é", "f": (0.5,)}, "second", domain="custom"),
    )
    inputs = {"x": TensorType(np.dtype(np.float16), ("N", None, 3)), "any": TensorType()}
    graph = Graph(nodes, inputs, ("y", "a"), {"w": np.array(3, ml_dtypes.bfloat16)}, "net", mixed=True)
    back = from_onnx(onnx.ModelProto.FromString(graph.to_onnx().SerializeToString()))
    assert [vars(node) for node in back.nodes] == [vars(node) for node in nodes]
    assert (back.inputs, back.outputs, back.name, back.mixed) == (inputs, ("y", "a"), "net", True)
    np.testing.assert_array_equal(back.constants["w"], graph.constants["w"], strict=True)


@pytest.mark.parametrize(
    ("op", "x", "attributes", "opset"),
    [
        ("LeakyRelu", X, {"alpha": 1}, 18),
        ("AveragePool", X, {"kernel_shape": (2, 2), "dilations": (2, 2)}, 19),
        ("Cast", X, {"to": onnx.TensorProto.FLOAT8E5M2}, 19),
        ("Gelu", X, {}, 20),
        ("IsInf", X.astype(np.float16), {}, 20),
        ("Swish", X, {}, 24),
    ],
)
def test_the_opset_is_the_lowest_that_expresses_the_graph(op, x, attributes, opset):
    model = single_node(op, {"x": x}, **attributes).to_onnx()
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == opset


def test_weights_too_large_for_a_protobuf_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_INLINE_BYTES", 1000)
    constants = {
        "v": np.arange(2000, dtype=np.float32),
        "w": np.full(2000, 7, np.float32),
        "b": X[0, 0, 0, :1],
    }
    graph = Graph(
        (Node("Sum", ("x", *constants), ("y",)),), {"x": TensorType(X.dtype, (1,))}, ("y",), constants
    )
    export.save_onnx(graph, tmp_path / "big.onnx")
    assert (tmp_path / "big.onnx.data").stat().st_size == 8192 + 8000
    onnx.checker.check_model(tmp_path / "big.onnx", full_check=True)
    np.testing.assert_equal(read_onnx(tmp_path / "big.onnx").constants, constants)


def test_an_average_pool_keeps_glows_default_only_in_a_model_of_ours():
    graph = single_node("AveragePool", {"x": X}, kernel_shape=(2, 2), pads=(1, 1, 1, 1))
    ours, foreign = graph.to_onnx(), graph.to_onnx()
    foreign.producer_name = "another"
    corners = [fakelowp.run(each, X, "reference:glow")["y"].flat[0] for each in (graph, ours, foreign)]
    assert corners == [0.25, 0.25, 1]
