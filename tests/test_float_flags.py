import ctypes
import platform
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx.parser
import pytest
import torch

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.float_flags import default_flags, process_flags
from tests.bits import assert_same_bits

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sets the flags through libm")

ON_X86 = platform.machine() == "x86_64"
DIRECTIONS = (
    {"up": 0x800, "down": 0x400, "zero": 0xC00}
    if ON_X86
    else {"up": 1 << 22, "down": 2 << 22, "zero": 3 << 22}
)
TINY = np.full((2, 4), 2.0**-130, np.float32)
DOUBLE = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 20]> g (float[2,4] x) => (float[2,4] y) { y = Add(x, x) }'
)


@contextmanager
def flags(kind):
    torch.set_flush_denormal(kind == "flush")
    ctypes.CDLL(None).fesetround(DIRECTIONS.get(kind, 0))
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        ctypes.CDLL(None).fesetround(0)


def current():
    if (TINY + TINY).view(np.uint32).max() == 0:
        return "flush"
    return {bits: name for name, bits in DIRECTIONS.items()}.get(ctypes.CDLL(None).fegetround(), "default")


class Doubler:
    name = "doubler"

    def __init__(self):
        self.seen = set()

    def supports(self, node, graph):
        self.seen.add(current())
        return True

    def compile(self, graph):
        self.seen.add(current())
        return lambda feeds: self.seen.add(current()) or {"y": feeds["x"] + feeds["x"]}


@pytest.mark.parametrize("kind", ["flush", *DIRECTIONS])
def test_scopes_nest_and_restore(kind):
    with flags(kind):
        with pytest.raises(KeyError), default_flags:
            seen = [current(), default_flags(current)(), process_flags(current)(), current()]
            raise KeyError
        assert [*seen, current()] == ["default", "default", kind, "default", kind]


def test_flags_that_a_backend_sets_stay_with_the_process():
    with flags("default"):
        with default_flags:
            process_flags(torch.set_flush_denormal)(True)
            assert current() == "default"
        assert current() == "flush"


def test_the_process_flushing_subnormals_changes_nothing(monkeypatch):
    monkeypatch.setenv("FAKELOWP_THREADS", "3")
    a, identity = np.full((512, 512), 2.0**-130, np.float32), np.eye(512, dtype=np.float32)
    with flags("flush"):
        emulated = fakelowp.matmul(a, identity, profile="bf16")
        by_reference = fakelowp.matmul(a[:2], identity, profile="reference:bf16")
        rounded = fakelowp.round(a, "bf16")
    for result in (emulated, by_reference, rounded, fakelowp.matmul(a, identity, profile="bf16")):
        assert_same_bits(result, a[: len(result)])


@pytest.mark.parametrize("kind", ["flush", *DIRECTIONS])
@pytest.mark.parametrize("operator", ["Gemm", "Softmax", "LayerNormalization", "Div"])
def test_cases_and_their_results_are_the_same(kind, operator):
    def tensors():
        for index in range(12):
            case = fakelowp.strategies.case_at(operator, 0, index, format="bf16")
            yield from case.tensors.values()
            yield from fakelowp.run(case.graph, case.feeds, "emulator:bf16").values()
            for backend in ("reference:bf16", "exact"):
                yield from load_backend(backend).compile(case.graph)(case.feeds).values()

    with flags(kind):
        during = list(tensors())
    for got, expected in zip(during, tensors(), strict=True):
        assert got.tobytes() == expected.tobytes()


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_backend_keeps_the_flags_and_its_flushing_is_seen(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path))
    backend, zeros = Doubler(), np.zeros_like(TINY)
    with flags("flush"):
        assert not fakelowp.compare(TINY, zeros, "allclose:0,0").ok
        with pytest.raises(fakelowp.Mismatch):
            fakelowp.check(DOUBLE, {"x": TINY}, backend, "reference:fp32", "exact")
    assert backend.seen == {"flush"}


def test_a_probed_function_keeps_the_flags():
    def multiply(a, b):
        raise RuntimeError(f"under {current()}")

    with flags("up"), pytest.raises(fakelowp.Error, match="under up"):
        fakelowp.probe(multiply)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS's BLAS has no threads of its own")
def test_blas_threads_that_started_under_other_flags(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = f"""
import ctypes
ctypes.CDLL(None).fesetround({DIRECTIONS["up"]})
import numpy as np
ctypes.CDLL(None).fesetround(0)
import fakelowp
from fakelowp.graph.model import single_node
feeds = dict(a=np.ones((512, 64)), b=np.zeros((64, 512)))
feeds["b"][0], feeds["b"][1] = 1, 2.0**-60
assert (fakelowp.run(single_node("MatMul", feeds), feeds, "exact")["y"] == 1).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
