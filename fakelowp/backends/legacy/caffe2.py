"""Real Caffe2, from the last PyTorch wheel that has it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fakelowp.backends.legacy import legacy_worker
from fakelowp.backends.protocol import Program
from fakelowp.backends.registry import DEFAULT_TIMEOUT
from fakelowp.backends.runtime import Runtime, declared_feeds
from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.frontends.caffe2 import net_from_graph
from fakelowp.frontends.caffe2.blobs import DATA_TYPES, Blob, Int8Tensor, to_blob, to_tensors
from fakelowp.frontends.caffe2.exporting import EXPORTERS
from fakelowp.graph import Graph, Node, Tensors


class Caffe2(Runtime):
    refusal = re.compile(
        r"(?i)unsupported|not (yet )?(supported|implemented)|only supports?|Tensor type mismatch"
        r"|Cannot create operator of type"
    )

    def __init__(self, timeout: str = str(DEFAULT_TIMEOUT)) -> None:
        super().__init__("caffe2")
        self._worker = legacy_worker("caffe2", timeout)
        self._declare({"caffe2": self._worker.start()}, preferred_format="fp32")  # it has no fp16 on a CPU

    def _knows(self, node: Node, graph: Graph) -> bool:
        return not node.domain and not node.pinned and node.op in EXPORTERS

    def compile(self, graph: Graph) -> Program:
        net, weights = net_from_graph(graph)

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            tensors = weights | declared_feeds(graph, feeds)
            blobs = {name: to_blob(name, tensors) for name in net.external_input}
            tensors |= to_tensors(self.run_net(net, blobs, list(net.external_output)))
            return {name: tensors[name] for name in graph.outputs}

        return run

    def run_net(self, net: Any, blobs: Mapping[str, Blob], outputs: Sequence[str]) -> dict[str, Blob]:
        """Runs a NetDef as it is, in an empty workspace."""
        for blob in blobs.values():
            if isinstance(blob, np.ndarray) and blob.dtype not in DATA_TYPES:
                raise Unsupported(f"Caffe2 has no {blob.dtype.name} tensors")
        with self._failing_as(BackendFailure):
            results = self._worker.call("run", net.SerializeToString(), blobs, outputs)
        return {
            name: Int8Tensor(*result) if isinstance(result, tuple) else result
            for name, result in zip(outputs, results, strict=True)
        }
