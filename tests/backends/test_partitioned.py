import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fakelowp.backends import load_backend
from fakelowp.backends.partitioned import Partitioned
from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Node, TensorType

X = np.linspace(-1, 1, 6, dtype=np.float16).reshape(2, 3)


class Only:
    """The fp32 reference on some operators, which keeps what it is given."""

    def __init__(self, *ops):
        self.name, self.ops, self.graphs, self.fed, self.alive = "only", ops, [], [], []

    def supports(self, node, graph):
        return node.op in self.ops

    def compile(self, graph):
        self.graphs.append(graph)

        def run(feeds):
            self.alive.append(sum(each() is not None for each in self.fed))
            self.fed += map(weakref.ref, feeds.values())
            assert {name: TensorType.of(array) for name, array in feeds.items()} == graph.inputs
            return load_backend("reference:fp32").compile(graph)(feeds)

        return run


def chain(*ops, x=X):
    nodes = tuple(Node(op, (f"t{i}",), (f"t{i + 1}",)) for i, op in enumerate(ops))
    return Graph(nodes, {"t0": TensorType.of(x)}, nodes[-1].outputs)


def partitioned(backend, graph):
    return Partitioned(backend, load_backend("reference:fp32")).compile(graph)


def test_each_node_is_placed_and_a_real_backend_gets_the_declared_type():
    program = partitioned(Only("Neg"), chain("Abs", "Neg", "Relu"))
    assert program.placement == {"t1": "reference:fp32", "t2": "only", "t3": "reference:fp32"}
    assert_array_equal(program({"t0": X})["t3"], np.zeros((2, 3)))


def test_intermediates_are_freed():
    backend, x = Only("Neg"), X.astype(np.float32)
    assert_array_equal(partitioned(backend, chain(*["Abs", "Neg"] * 5, x=x))({"t0": x})["t10"], -abs(x))
    assert backend.alive == [0] * 5


def test_what_the_fallback_computes_from_constants_is_a_constant():
    nodes = (Node("Abs", ("negated",), ("shape",)), Node("Reshape", ("x", "shape"), ("y",)))
    graph = Graph(nodes, {"x": TensorType.of(X)}, ("y", "x", "negated"), {"negated": np.array([-3, -2])})
    backend = Only("Reshape")
    program = partitioned(backend, graph)
    for _ in range(2):
        y, x, negated = program({"x": X}).values()
    assert (y.shape, x.tolist(), negated.tolist()) == ((3, 2), X.tolist(), [-3, -2])
    assert [list(each.constants) for each in backend.graphs] == [["shape"]]


def test_a_node_that_neither_runs_is_unsupported():
    with pytest.raises(Unsupported, match="runs Abs 't2'"):
        Partitioned(Only("Neg"), Only("Relu")).compile(chain("Neg", "Abs"))
