import numpy as np
import pytest

from fakelowp.backends import load_backend
from fakelowp.frontends.onnx_model import from_onnx
from fakelowp.graph import TensorType
from fakelowp.graph.model import single_node
from tests.frontends.onnx_builders import parse

X = np.ones((3, 8), np.float32)
QUANTISATION = {"scale": np.array(0.5, np.float32), "zero": np.array(1, np.int32)}
BAGS = {"indices": np.array([0, 1, 2]), "lengths": np.array([1, 2], np.int32)}


def test_a_shape_that_the_graph_computes_is_known_once_the_inputs_are():
    text = """(float[N,6] x) => (y) <int64[1] zero = {0}, int64[1] two = {2}, int64[1] rest = {-1}>
    { s = Shape(x)  n = Gather(s, zero)  m = Mul(n, two)
      t = Concat<axis = 0>(m, rest)  y = Reshape(x, t) }"""
    graph = from_onnx(parse(text))
    assert graph.types["y"] == TensorType(X.dtype, (None, None))
    assert graph.bound_to({"x": np.ones((5, 6))}).types["y"] == TensorType(X.dtype, (10, 3))


def test_two_float_types_give_the_first_and_invalid_shapes_give_nothing():
    assert single_node("Add", {"a": X.astype(np.float16), "b": X}).types["y"] == TensorType(
        np.float16, (3, 8)
    )
    assert single_node("MatMul", {"a": X, "b": X}).types["y"] == TensorType()


@pytest.mark.parametrize(
    ("op", "feeds", "outputs", "attributes"),
    [
        ("Logit", {"x": X}, "y", {}),
        ("LayerNorm", {"x": X}, "yms", {"axis": 1}),
        ("LayerNormInt8Quantize", {"x": X, **QUANTISATION}, "yms", {}),
        ("Int8Quantize", {"x": X, **QUANTISATION}, "y", {}),
        ("Int8Dequantize", {"x": X.astype(np.uint8), **QUANTISATION}, "y", {}),
        ("SparseLengthsReduce", {"x": X, **BAGS}, "y", {}),
        ("SparseLengthsReduce", {"x": np.zeros((3, 12), np.uint8), **BAGS}, "y", {"bits": 4}),
        ("RowwiseQuantize", {"x": X}, "y", {"bits": 4}),
        ("RowwiseDequantize", {"x": np.zeros((3, 12), np.uint8)}, "y", {"bits": 8}),
        ("Int8FCPackWeight", {"x": X, "bias": X[:, 0]}, "abcdef", {"in_scale": 0.5}),
    ],
)
def test_our_own_operators_have_the_types_that_the_reference_gives(op, feeds, outputs, attributes):
    graph = single_node(op, feeds, outputs, **attributes)
    results = load_backend("reference:nnpi").compile(graph)(feeds)
    assert {name: graph.types[name] for name in outputs} == {
        name: TensorType.of(results[name]) for name in outputs
    }
