"""The one graph representation, and what can be done to it without arithmetic on floats."""

from fakelowp.graph.model import Graph, Node, Tensors, TensorType

__all__ = ["Graph", "Node", "TensorType", "Tensors"]
