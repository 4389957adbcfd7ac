"""Runs the case in this folder again, on the runtime that failed it: `python reproduce.py`.

It needs NumPy and that runtime, and not fakelowp. It exits with 1 if the result is still the recorded
wrong one, with 0 if it has changed, and as the runtime does if that fails. summary.txt says what is wrong.
This text is the same in every dump.
"""

import json
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent


def load(stem: str) -> dict[str, Any]:
    """A type that NumPy lacks, such as bfloat16, has its bits in a field named after it."""
    path = HERE / f"{stem}.npz"
    return dict(np.load(path, allow_pickle=False)) if path.exists() else {}


def typed(array: Any) -> Any:
    if not array.dtype.names:
        return array
    import ml_dtypes

    return array[array.dtype.names[0]].view(getattr(ml_dtypes, array.dtype.names[0]))


def numbers(array: Any) -> Any:
    if array.dtype.names == ("bfloat16",):
        return (array["bfloat16"].astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return typed(array).astype(np.float64)


def on_onnxruntime(case: dict[str, Any], feeds: dict[str, Any]) -> list[Any]:
    import ctypes

    import onnxruntime

    def value(array: Any) -> Any:
        if array.dtype.names != ("bfloat16",):
            return onnxruntime.OrtValue.ortvalue_from_numpy(array)
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), 16)

    def result(given: Any) -> Any:
        if given.element_type() != 16:
            return given.numpy()
        data = ctypes.string_at(given.data_ptr(), given.tensor_size_in_bytes())
        return np.frombuffer(data, [("bfloat16", "u2")]).reshape(given.shape())

    onnxruntime.disable_telemetry_events()
    settings, options = case["settings"], onnxruntime.SessionOptions()
    for key in (key for key in settings if key.startswith("mlas.")):
        options.add_session_config_entry(key, settings[key])
    provider = settings.get("provider", "CPUExecutionProvider")
    own = {"use_tf32": settings["use_tf32"]} if provider.startswith("CUDA") else {}
    session = onnxruntime.InferenceSession(str(HERE / case["model"]), options, [(provider, own)])
    return [*map(result, session.run_with_ort_values(None, {name: value(x) for name, x in feeds.items()}))]


def on_tvm(case: dict[str, Any], feeds: dict[str, Any]) -> list[Any]:
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(model := onnx.load(HERE / case["model"]))
    if not any(
        each.name == "training_mode" and each.i for node in model.graph.node for each in node.attribute
    ):
        module = tvm.relax.transform.DecomposeOpsForInference()(module)
    main = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    results = main(*(tvm.runtime.tensor(typed(x)) for x in feeds.values()))
    return [each.numpy() for each in (results if len(case["outputs"]) > 1 else [results])]


def on_iree(case: dict[str, Any], feeds: dict[str, Any]) -> list[Any]:
    import onnx
    from iree import compiler, runtime
    from iree.compiler.extras import onnx_importer

    model = onnx.shape_inference.infer_shapes(onnx.load(HERE / case["model"]), data_prop=True)
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    source = info.create_module(context=compiler.ir.Context()).operation
    onnx_importer.NodeImporter.define_function(info.main_graph, source).import_all()
    binary = compiler.compile_str(source.get_asm(binary=True), input_type="onnx", extra_args=IREE_FLAGS)
    config = runtime.Config("local-sync")
    main = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, binary), config)["main"]
    results = main(*map(typed, feeds.values()))
    return [np.array(each.to_host()) for each in (results if len(case["outputs"]) > 1 else [results])]


IREE_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",  # by default it would not run the declared types
    "--mlir-disable-threading",
)


def torch_function(program: dict[str, Any], device: str, compiler: str, tensors: list[Any]) -> Any:
    """A function that makes the recorded calls, compiled if a compiler is named. Tensors have numbers."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def run(*given: Any) -> list[Any]:
        live = [*given]

        def decoded(x: Any) -> Any:
            if not isinstance(x, dict):
                return [*map(decoded, x)] if isinstance(x, list) else x
            ((kind, value),) = x.items()
            if kind == "literal":
                return torch.tensor(value[0], dtype=getattr(torch, value[1])).reshape(value[2])
            if kind in ("tuple", "slice"):
                return tuple(decoded(value)) if kind == "tuple" else slice(*value)
            if kind in ("tensor", "torch"):
                return live[value] if kind == "tensor" else getattr(torch, value)
            return device if kind == "device" else ...

        with torch.device(device):
            for name, arguments, keywords in program["calls"]:
                function = attrgetter(name.removeprefix("torch."))(torch)
                results = function(*decoded(arguments), **{key: decoded(x) for key, x in keywords.items()})
                live += [
                    x
                    for x in (results if isinstance(results, tuple | list) else [results])
                    if torch.is_tensor(x)
                ]
        return [live[at] for at in program["outputs"]]

    if not compiler:
        return run
    torch.compiler.reset()  # or it would stop compiling after a few graphs
    return torch.compile(make_fx(run)(*tensors), backend=compiler, fullgraph=True, dynamic=False)


def on_torch(case: dict[str, Any], feeds: dict[str, Any]) -> list[Any]:
    import torch

    def tensor(x: Any) -> Any:
        (name,) = x.dtype.names or (x.dtype.name,)
        return torch.from_numpy(np.array(x.view(f"i{x.itemsize}"))).view(getattr(torch, name)).to(device)

    settings = case["settings"]
    device = settings.get("device", "cpu")
    torch.set_float32_matmul_precision(settings.get("float32_matmul_precision", "highest"))
    for key in (key for key in settings if ".allow_" in key and not key.endswith("_sdp")):
        owner, _, attribute = key.rpartition(".")
        setattr(attrgetter(owner)(torch.backends), attribute, settings[key] == "true")
    tensors = [*map(tensor, feeds.values())]
    with torch.no_grad():
        results = torch_function(case["program"], device, settings.get("compile", ""), tensors)(*tensors)
    return [each.cpu().double().numpy() for each in results]


def main() -> int:
    case = json.loads((HERE / "reproduce.json").read_text("utf-8"))
    runtimes = {"onnxruntime": on_onnxruntime, "tvm": on_tvm, "iree": on_iree, "torch": on_torch}
    feeds = load(case["inputs"])
    results = runtimes[case["runtime"]](case, {name: feeds[name] for name in case["names"]})
    recorded, expected, is_same = load(case["recorded"]), load(case["expected"]), True
    for name, got in zip(case["outputs"], map(numbers, results), strict=True):
        print(f"{name!a}\n  got:      {got}")
        if name in expected:
            print(f"  expected: {(right := numbers(expected[name]))}")
            if right.shape == got.shape:
                print(
                    f"  largest difference: {np.abs(np.where(got == right, 0, got - right)).max(initial=0)}"
                )
        is_same &= name in recorded and np.array_equal(got, numbers(recorded[name]), equal_nan=True)
    print("Reproduced: this is the recorded wrong result." if is_same else "This is not the recorded result.")
    return int(is_same)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        sys.exit(main())
