import numpy as np
import pytest

import fakelowp
from fakelowp.checking import replay
from fakelowp.dumps import read_dump
from fakelowp.graph import Graph, Node, TensorType
from tests.checking.cases import Device, mismatch, normal

X, W, DY = normal(4, 6), normal(6, 6, seed=1), normal(4, 6, seed=2)
# y = relu(x @ w) + x, so that x has two paths.
GRAPH = Graph(
    (Node("MatMul", ("x", "w"), ("h",)), Node("Relu", ("h",), ("r",)), Node("Add", ("r", "x"), ("y",))),
    {"x": TensorType.of(X)},
    ("y",),
    {"w": W},
)


class Differentiating(Device):
    def __init__(self, skip=1.0):
        super().__init__("reference:fp32")
        self.skip = np.float32(skip)

    def gradients(self, graph, feeds, output_gradients):
        x, w, dy = feeds["x"], feeds["w"], output_gradients["y"]
        dh = dy * (x @ w > 0)
        return {"x": dh @ w.T + self.skip * dy, "w": x.T @ dh}


@pytest.mark.parametrize("against", ["exact", Differentiating()])
def test_right_gradients_pass_the_bound_weights_included(against):
    result = fakelowp.check(GRAPH, {"x": X}, Differentiating(), against, output_gradients={"y": DY})
    assert set(result.comparison.tensors) == {"y", "x.grad", "w.grad"}
    assert "w.grad: largest difference" in result.report()


@pytest.mark.parametrize("criterion", [None, "allclose:1e-4,1e-4"])
def test_a_wrong_gradient_fails_and_replays(criterion):
    faulty = Differentiating(skip=1.01)
    error = mismatch(GRAPH, {"x": X}, faulty, "exact", criterion, output_gradients=DY)
    assert "x.grad:" in str(error)
    assert "w.grad:" not in str(error)
    dump = read_dump(error.dump)
    assert replay(dump, faulty).failed
    assert replay(dump, Differentiating()).ok


def test_a_backend_without_gradients_says_so():
    with pytest.raises(fakelowp.Unsupported, match="device computes no gradients"):
        fakelowp.check(GRAPH, {"x": X}, Device(), output_gradients={"y": DY})


@pytest.mark.parametrize(
    ("given", "message"), [({"yy": DY}, "unknown output 'yy'"), ({"y": DY.T}, "shape"), ({}, "at least one")]
)
def test_bad_output_gradients_are_named(given, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.check(GRAPH, {"x": X}, Differentiating(), output_gradients=given)
