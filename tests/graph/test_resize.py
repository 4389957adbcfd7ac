"""Resize with scales that binary cannot hold."""

import numpy as np
import pytest

import fakelowp
from fakelowp.graph import Graph, Node, TensorType
from tests.backends.real import real_backend

FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def resize(size, scale, **attributes):
    x = np.arange(size, dtype=np.float32).reshape(1, 1, 1, size)
    node = Node("Resize", ("x", "", "scales"), ("y",), attributes)
    return Graph((node,), {"x": TensorType.of(x)}, ("y",), {"scales": np.float32([1, 1, 1, scale])}), x


@pytest.mark.parametrize(
    "backend", ["reference:fp32", "emulator:fp32", "emulator:bf16", "emulator:nnpi", "exact"]
)
@pytest.mark.parametrize(
    ("size", "up", "down"), [(30, 1, 3), (30, 7, 10), (210, 1, 7), (100, 13, 10), (50, 1, 50)]
)
def test_a_scale_means_the_ratio_that_it_was_rounded_from(backend, size, up, down):
    graph, x = resize(size, up / down, **FLOOR)
    y = fakelowp.run(graph, x, backend)["y"]
    assert y.ravel().tolist() == [place * down // up for place in range(size * up // down)]
    assert graph.types["y"].shape == y.shape


@pytest.mark.parametrize("backend", ["reference:fp32", "emulator:fp32"])
def test_sizes_give_exact_places(backend):
    nodes = (Node("Resize", ("x", "", "", "sizes"), ("y",), FLOOR),)
    for size, count in [(14, 18), (7, 9), (25, 55), (99, 9)]:
        x = np.arange(size, dtype=np.float32)
        graph = Graph(nodes, {"x": TensorType.of(x)}, ("y",), {"sizes": np.int64([count])})
        assert fakelowp.run(graph, x, backend)["y"].tolist() == [i * size // count for i in range(count)]


@pytest.mark.parametrize("attributes", [FLOOR, {}, {"nearest_mode": "floor"}, {"mode": "linear"}])
@pytest.mark.parametrize(("size", "scale"), [(30, 1 / 3), (30, 0.7), (21, 1 / 7), (90, 1 / 30), (100, 0.29)])
def test_such_a_scale_is_no_false_alarm(attributes, size, scale):
    assert fakelowp.check(*resize(size, scale, **attributes), real_backend("onnxruntime")).ok


def test_halving_still_has_one_right_answer():
    class OffByOne:
        name = "off-by-one"

        def supports(self, node, graph):
            return True

        def compile(self, graph):
            return lambda feeds: {"y": np.maximum(feeds["x"][..., ::2] - 1, 0)}

    with pytest.raises(fakelowp.Mismatch):
        fakelowp.check(*resize(30, 0.5, **FLOOR), OffByOne())
