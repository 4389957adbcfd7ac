"""Apache TVM: its Relax front end for ONNX, and its default pipeline for the `llvm` target."""

import io
import re
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from fakelowp.backends.compilers.base import Compiler, Executable
from fakelowp.graph import Graph, Node


class Tvm(Compiler):
    refusal = re.compile(
        r"(?i)not (yet |currently )?(supported|implemented)|unsupported|only (\w+ )?support|not support|supports? only"
    )

    def __init__(self) -> None:
        super().__init__()
        self.name = "tvm"
        self.versions = {"tvm": tvm.__version__}
        self._operators = frozenset(onnx_frontend._get_convert_map())

    def _knows(self, node: Node, graph: Graph) -> bool:
        return (
            super()._knows(node, graph) and node.op in self._operators and not _is_empty_product(node, graph)
        )

    def _accept(self, model: onnx.ModelProto) -> tvm.IRModule:
        # The front end prints what it then raises, and warns of each name that it changes.
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return onnx_frontend.from_onnx(model)

    def _build(self, model: onnx.ModelProto) -> Executable:
        module = relax.transform.DecomposeOpsForInference()(self._accept(model))
        main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
        several = len(model.graph.output) > 1

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            results = main(*map(tvm.runtime.tensor, arrays))
            return [
                result.numpy() if isinstance(result, tvm.runtime.Tensor) else np.array(result, np.int64)
                for result in (results if several else [results])
            ]

        return run


def _is_empty_product(node: Node, graph: Graph) -> bool:
    """TVM leaves the output of a product over nothing unwritten, so no run of it could be replayed."""
    if node.op not in ("MatMul", "Gemm"):
        return False
    shape = graph.types[node.inputs[0]].shape if node.inputs[0] in graph.types else None
    return bool(shape and shape[0 if node.attributes.get("transA") else -1] == 0)
