"""torch and ONNX Runtime take no shortcut in precision unless asked, and say which they were allowed."""

import os
import subprocess
import sys

import numpy as np
import pytest

import fakelowp
from fakelowp.graph.model import single_node
from tests.backends.real import real_backend

FEEDS = {"a": np.float32([[1 + 2**-20]]), "b": np.float32([[1]])}
PRODUCT = single_node("MatMul", FEEDS)

# In a process of its own, because torch's defaults cannot be set again.
SCRIPT = """
import numpy as np, torch
from fakelowp.backends import load_backend
from fakelowp.graph.model import single_node

b, matmul = torch.backends, torch.backends.cuda.matmul
def state():
    leaves = matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv
    return [each.fp32_precision for each in leaves] + [
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation, b.cuda.fp16_bf16_reduction_math_sdp_allowed(),
    ]

class Spy(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.matmul, torch.autograd.backward):
            seen.append(state())
        return function(*arguments, **keywords or {})

feeds = {"a": np.ones((2, 2), "f4"), "b": np.ones((2, 2), "f4")}
graph = single_node("MatMul", feeds)
def check(options, expected):
    global seen
    backend, before, seen = load_backend("torch,isolate=false" + options), state(), []
    with Spy():
        backend.compile(graph)(feeds)
        backend.gradients(graph, feeds, {"y": feeds["a"]})
    assert seen == [expected] * 3, seen
    assert state() == before

strict = ["ieee"] * 5 + [False] * 4
check("", strict)
check(",tf32=true,reduced_reduction=true", ["tf32"] * 5 + [True, True, False, True])
check(",bf16_products=1,fp16_accumulation=1", ["ieee"] * 3 + ["bf16"] * 2 + [False, False, True, False])
assert b.cudnn.allow_tf32 and not matmul.allow_tf32

b.fp32_precision = "tf32"
check("", strict)
b.fp32_precision = "ieee"
assert matmul.fp32_precision == "ieee"

torch.set_float32_matmul_precision("medium")
matmul.allow_fp16_accumulation = True
b.cuda.allow_fp16_bf16_reduction_math_sdp(True)
check("", strict)
assert torch.get_float32_matmul_precision() == "medium"
"""


def test_torch_is_set_for_a_run_and_put_back():
    real_backend("torch,isolate=false")
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_autocast_around_a_run_changes_nothing():
    backend = real_backend("torch,isolate=false")
    import torch

    with torch.autocast("cpu"):
        assert backend.compile(PRODUCT)(FEEDS)["y"].item() == 1 + 2**-20
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("backend", "key", "value"),
    [("torch,isolate=false", "cudnn.conv.fp32_precision", "ieee"), ("onnxruntime", "use_tf32", "0")],
)
def test_a_dump_records_the_settings(backend, key, value):
    with pytest.raises(fakelowp.Mismatch) as caught:
        fakelowp.check(PRODUCT, FEEDS, real_backend(backend), "emulator:fp16", criterion="exact")
    assert f'"{key}": "{value}"' in (caught.value.dump / "dump.json").read_text()


@pytest.mark.parametrize(
    ("options", "tf32", "gemm"),
    [
        ({}, "0", "2"),
        ({"tf32": "1", "reduced_reduction": "1"}, "1", "0"),
        ({"fp16_accumulation": "1"}, "0", "1"),
    ],
)
def test_the_cuda_provider_is_told(monkeypatch, options, tf32, gemm):
    real_backend("onnxruntime,isolate=false")
    from fakelowp.backends.compilers.onnxruntime import OnnxRuntime, onnxruntime

    seen = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            seen.extend(providers)
            super().__init__(model, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return ["CUDAExecutionProvider"]

        def run_with_ort_values(self, *arguments):
            seen.append(os.environ["ORT_CUDA_GEMM_OPTIONS"])
            return super().run_with_ort_values(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setenv("ORT_CUDA_GEMM_OPTIONS", "4")
    backend = OnnxRuntime("CUDA", **options)
    backend.compile(PRODUCT)(FEEDS)
    assert seen[-2:] == [("CUDAExecutionProvider", {"use_tf32": tf32}), gemm]
    assert (backend.abilities.versions["use_tf32"], backend.abilities.versions["ORT_CUDA_GEMM_OPTIONS"]) == (
        tf32,
        gemm,
    )
    assert os.environ["ORT_CUDA_GEMM_OPTIONS"] == "4"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torch,tf32=maybe,isolate=false", "tf32 must be true or false"),
        ("onnxruntime,tf32=true", "provider=CUDA"),
    ],
)
def test_bad_settings_are_refused(text, message):
    with pytest.raises(fakelowp.Error, match=message):
        real_backend(text)


def test_switches_that_torchs_test_utilities_froze_are_set_all_the_same(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    assert fakelowp.check(PRODUCT, FEEDS, "torch,isolate=false").ok
