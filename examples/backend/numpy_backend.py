"""A fakelowp backend that runs a few operators with NumPy, in the graph's declared types."""

import numpy as np

import fakelowp

OPERATORS = {
    "Add": np.add,
    "Mul": np.multiply,
    "MatMul": np.matmul,
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}


class NumpyBackend:
    name = "numpy"

    # Each option of the backend string arrives as text: numpy,warnings=warn
    def __init__(self, warnings="ignore"):
        if warnings not in ("ignore", "warn"):
            raise fakelowp.Error(f"warnings must be ignore or warn, not {warnings!r}")
        self.warnings = warnings
        self.versions = {"numpy": np.__version__}

    def supports(self, node, graph):
        return not node.domain and node.op in OPERATORS

    def compile(self, graph):
        def run(feeds):
            tensors = dict(graph.constants)
            with np.errstate(all=self.warnings):
                tensors |= {name: feeds[name].astype(type.dtype) for name, type in graph.inputs.items()}
                for node in graph.nodes:
                    tensors[node.outputs[0]] = OPERATORS[node.op](*(tensors[name] for name in node.inputs))
            return {name: np.asarray(tensors[name]) for name in graph.outputs}

        return run
