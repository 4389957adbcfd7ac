"""Caffe2 nets to graphs, and back."""

from fakelowp.frontends.caffe2.exporting import net_from_graph
from fakelowp.frontends.caffe2.nets import graph_from_nets
from fakelowp.frontends.caffe2.reading import read_net

__all__ = ["graph_from_nets", "net_from_graph", "read_net"]
