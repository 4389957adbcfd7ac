import numpy as np
import onnx

from fakelowp.backends import load_backend
from fakelowp.backends.converting import Converting, convert
from fakelowp.graph import Graph, Node, TensorType

FLOAT, HALF = np.dtype(np.float32), np.dtype(np.float16)

GRAPH = Graph(
    (
        Node("Shape", ("x",), ("shape",)),
        Node("ConstantOfShape", ("shape",), ("zeros",)),
        Node("Cast", ("count",), ("number",), {"to": onnx.TensorProto.FLOAT}),
        Node("Sum", ("x", "zeros", "number", "tiny"), ("sum",)),
        Node("Cast", ("factors",), ("scales",), {"to": onnx.TensorProto.FLOAT}),
        Node("Resize", ("sum", "", "scales"), ("y",)),
    ),
    {"x": TensorType(FLOAT, (1, 1, 2)), "count": TensorType(np.dtype(np.int64), ())},
    ("y",),
    {"tiny": np.array(1e-9, FLOAT), "factors": np.int64([1, 1, 2])},
)


def test_data_is_converted_and_parameters_are_not():
    converted = convert(GRAPH, HALF)
    onnx.checker.check_model(converted.to_onnx(), full_check=True)
    assert {name for name, type in converted.types.items() if type.dtype == FLOAT} == {"scales"}
    assert converted.types["y"].dtype == HALF


def test_results_come_back_in_the_declared_type():
    backend = Converting("converted", load_backend("reference:fp16"), "fp16")
    assert all(backend.supports(node, GRAPH) for node in GRAPH.nodes)
    assert not hasattr(backend, "gradients")
    y = backend.compile(GRAPH)({"x": np.float32([[[0.1, 1e5]]]), "count": np.array(0)})["y"]
    assert y.dtype == FLOAT
    assert y.ravel().tolist() == [np.float16(0.1)] * 2 + [np.inf] * 2


def test_the_lowest_float_stays_finite():
    mask = np.float32([np.finfo(np.float32).min, -1e30, 0])
    graph = Graph((Node("Neg", ("mask",), ("y",)),), {}, ("y",), {"mask": mask})
    assert convert(graph, HALF).constants["mask"].tolist() == [-65504, -np.inf, 0]
