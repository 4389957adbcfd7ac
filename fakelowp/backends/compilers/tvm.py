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

from fakelowp.backends.compilers.base import Compiler, Executable, trains
from fakelowp.errors import CompileFailure
from fakelowp.graph import Graph, Node
from fakelowp.records import Trait


class Tvm(Compiler):
    refusal = re.compile(
        r"(?i)not (yet |currently )?(supported|implemented)|unsupported"
        r"|only (\w+ )?support|not support|supports? only"
    )

    def __init__(self) -> None:
        super().__init__("tvm")
        self._declare({"tvm": tvm.__version__})
        # Its Attention is Microsoft's operator of that name, not ONNX's.
        self._operators = onnx_frontend._get_convert_map().keys() - {"Attention"}

    def _knows(self, node: Node, graph: Graph) -> bool:
        return super()._knows(node, graph) and node.op in self._operators and not _folds_nothing(node, graph)

    def _try(self, graph: Graph) -> None:
        with self._failing_as(CompileFailure):
            relax.transform.LegalizeOps()(_imported(self._model(graph)))

    def _build(self, model: onnx.ModelProto) -> Executable:
        main = relax.VirtualMachine(tvm.compile(_imported(model), target="llvm"), tvm.cpu())["main"]
        several = len(model.graph.output) > 1

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            results = main(*map(tvm.runtime.tensor, arrays))
            return [
                result.numpy() if isinstance(result, tvm.runtime.Tensor) else np.array(result, np.int64)
                for result in (results if several else [results])
            ]

        return run


def _imported(model: onnx.ModelProto) -> tvm.IRModule:
    # The front end prints what it then raises, and warns of each name that it changes.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        module = onnx_frontend.from_onnx(model)
    # TVM's usual step after importing. It would turn a BatchNorm that trains into one that does not.
    return module if trains(model) else relax.transform.DecomposeOpsForInference()(module)


def _folds_nothing(node: Node, graph: Graph) -> bool:
    """TVM leaves the result of a sum over nothing unwritten, so no run of it could be replayed."""

    def any_empty(names: Sequence[str]) -> bool:
        return any(0 in (graph.types[name].shape or ()) for name in names if name in graph.types)

    folds = node.has(Trait.PRODUCT | Trait.REDUCES)
    return folds and any_empty(node.inputs[:1]) and not any_empty(node.outputs)
