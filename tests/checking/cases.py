"""Small graphs, and backends with faults, for the tests of checking, dumps and explaining."""

import numpy as np
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.cli import main
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node

FLUSHING = "emulator:nnpi,subnormals=flush"


def normal(*shape, scale=1.0, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale, dtype)


def matmul(m=3, k=20, n=5, scale=1.0, dtype=np.float32):
    feeds = {"a": normal(m, k, scale=scale, dtype=dtype), "b": normal(k, n, scale=scale, dtype=dtype, seed=1)}
    return single_node("MatMul", feeds), feeds


def stalling_sum(k=4000):
    """A half accumulator stops at 2,048, which its bound allows."""
    feeds = {"a": np.ones((1, k), np.float16), "b": np.ones((k, 2), np.float16)}
    return single_node("MatMul", feeds), feeds


def subnormal_matmul():
    return matmul(scale=3e-3)


def chain(dtype=np.float32):
    """Only `shrink` makes subnormals, and `grow` brings them back to where they matter."""
    nodes = (
        Node("MatMul", ("x", "w"), ("h",), name="project"),
        Node("Relu", ("h",), ("r",), name="rectify"),
        Node("Mul", ("r", "tiny"), ("s",), name="shrink", module="encoder.scale"),
        Node("Mul", ("s", "large"), ("g",), name="grow"),
        Node("Add", ("g", "h"), ("y",), name="residual"),
    )
    constants = {
        "w": normal(8, 6, scale=0.1, dtype=dtype),
        "tiny": np.array(2.0**-14, dtype),
        "large": np.array(2.0**14, dtype),
    }
    feeds = {"x": normal(4, 8, dtype=dtype)}
    return Graph(nodes, {"x": TensorType.of(feeds["x"])}, ("y",), constants, "chain"), feeds


class Device:
    """Computes as `like` does, without saying so. `tamper(outputs, graph)` may change the outputs."""

    name = "device"

    def __init__(self, like="reference:nnpi", tamper=None, lacks=()):
        self._like, self._tamper, self._lacks = load_backend(like), tamper, lacks
        self.compiled = []

    def supports(self, node, graph):
        return node.op not in self._lacks and self._like.supports(node, graph)

    def compile(self, graph):
        self.compiled.append(graph)
        program = self._like.compile(graph)

        def run(feeds):
            outputs = program(feeds)
            return (self._tamper and self._tamper(outputs, graph)) or outputs

        return run


def mismatch(*arguments, **options):
    with pytest.raises(fakelowp.Mismatch) as caught:
        fakelowp.check(*arguments, **options)
    return caught.value


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def saved(folder, graph, feeds):
    """The arguments that name this case on the command line."""
    (folder / "model.onnx").write_bytes(graph.to_onnx().SerializeToString())
    np.savez(folder / "inputs.npz", **feeds)
    return folder / "model.onnx", "--inputs", folder / "inputs.npz"
