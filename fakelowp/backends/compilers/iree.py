"""IREE: its ONNX importer, and its compiler for the `llvm-cpu` target."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from iree import compiler, runtime
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from iree.compiler.passmanager import PassManager

from fakelowp.backends.compilers.base import Compiler, Executable
from fakelowp.backends.reproduce import IREE_FLAGS
from fakelowp.backends.workers import signal_name
from fakelowp.errors import CompileFailure, Crash, Unsupported
from fakelowp.graph import Graph
from fakelowp.graph.export import split_weights

_FIRST_PASS = "builtin.module(func.func(convert-torch-onnx-to-torch))"


class Iree(Compiler):
    refusal = re.compile(
        r"(?i)failed to legalize operation 'torch\.operator'|unimplemented|unsupported|not supported"
    )

    def __init__(self) -> None:
        super().__init__("iree")
        self._declare({name: version(name) for name in ("iree-base-compiler", "iree-base-runtime")})
        self._config = runtime.Config("local-sync")

    def _try(self, graph: Graph) -> None:
        with self._failing_as(CompileFailure):
            module = _imported(self._model(graph))
            PassManager.parse(_FIRST_PASS, module.context).run(module)
        if '"onnx.' in module.get_asm():
            raise Unsupported("IREE has no lowering for it")

    def _build(self, model: onnx.ModelProto) -> Executable:
        # Weights past 2 GiB go in as arguments, since the compiler would hold several copies of a constant.
        model, large = split_weights(model)
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in large
        )
        weights = [
            runtime.asdevicearray(self._config.device, onnx.numpy_helper.to_array(each)) for each in large
        ]
        source = _imported(model).get_asm(binary=True)
        try:
            binary = compiler.compile_str(source, input_type="onnx", extra_args=IREE_FLAGS)
        except compiler.CompilerToolError as error:
            if killed := re.search(r"^Error code: -(\d+)$", str(error), re.MULTILINE):
                raise Crash(
                    f"iree-compile was killed by {signal_name(int(killed[1]))}", str(error)
                ) from error
            raise
        module = runtime.VmModule.copy_buffer(self._config.vm_instance, binary)
        main = runtime.load_vm_module(module, self._config)["main"]
        several = len(model.graph.output) > 1

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            results = main(*arrays, *weights)
            return [np.array(result.to_host()) for result in (results if several else [results])]

        return run


def _imported(model: onnx.ModelProto) -> Any:
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    context = ir.Context()
    context.enable_multithreading(False)
    module = info.create_module(context=context).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    return module
