"""The corners that ONNX's node tests leave out."""

import numpy as np
import pytest

import fakelowp
from fakelowp.graph.model import single_node
from tests.frontends.onnx_builders import onnx_runtime

X = np.arange(-6, 6).reshape(3, 4)
LOWEST = np.iinfo(np.int64).min


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Slice", [X, [-1], [LOWEST], [1], [-1]], {}),
        ("Slice", [X, [-9], [-20], [1], [-2]], {}),
        ("Pad", [X, [-1, 2, 1, -1], 9], {}),
        ("Pad", [X, [0, 2, 0, -1]], {"mode": "reflect"}),
        ("GatherElements", [X, [[-1, 0]]], {"axis": 1}),
        ("Range", [2**60, 2**60 + 7, 3], {}),
        ("Div", [X, -4], {}),
        ("Pow", [X, 3], {}),
        ("ReduceMean", [X.astype(np.int32), [1]], {}),
        ("ReduceMax", [X, [0]], {"keepdims": 0}),
        ("CumSum", [X, 1], {"exclusive": 1, "reverse": 1}),
        ("MatMul", [X, X.T], {}),
        ("NonZero", [X], {}),
    ],
)
def test_matches_onnx_runtime(op, inputs, attributes):
    feeds = {f"x{position}": np.asarray(each, order="C") for position, each in enumerate(inputs)}
    graph = single_node(op, feeds, **attributes)
    want = onnx_runtime(graph.to_onnx(), feeds)["y"]
    np.testing.assert_array_equal(fakelowp.run(graph, feeds, "reference:fp16")["y"], want, strict=True)


def test_a_predicate_reads_rounded_floats():
    feeds = {"a": np.float32([2049, 1e5]), "b": np.float32([2048, 2e5])}
    assert fakelowp.run(single_node("Equal", feeds), feeds, "reference:fp16")["y"].all()


def test_integer_division_by_zero_is_an_error():
    feeds = {"a": X, "b": X}
    with pytest.raises(fakelowp.Error, match="divided by zero"):
        fakelowp.run(single_node("Div", feeds), feeds)
