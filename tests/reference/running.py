"""Runs one operator on a backend that follows a profile."""

import numpy as np

from fakelowp.backends import load_backend
from fakelowp.graph.model import single_node


def one_node(op, *inputs, outputs=("y",), **attributes):
    """The graph and its feeds. Lists become float32."""
    feeds = {f"x{i}": np.asarray(x, getattr(x, "dtype", np.float32)) for i, x in enumerate(inputs)}
    return single_node(op, feeds, outputs, **attributes), feeds


def run(backend, op, *inputs, **attributes):
    graph, feeds = one_node(op, *inputs, **attributes)
    results = list(load_backend(backend).compile(graph)(feeds).values())
    return results[0] if len(results) == 1 else results
