"""The graph, the plan that a profile makes of it, and the one loop that runs a plan. No arithmetic."""

from fakelowp.graph.model import Graph
from fakelowp.graph.nodes import Node, Tensors, TensorType

__all__ = ["Graph", "Node", "TensorType", "Tensors"]
