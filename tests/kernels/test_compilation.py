import os
import platform
import subprocess
import sys

import pytest

from fakelowp.kernels import jit, products, tensor_cores
from fakelowp.kernels.target import Target, current_target
from fakelowp.kernels.tiles import Layout
from fakelowp.profiles import Rounding, load_profile
from fakelowp.profiles.formats import FP16, FP32

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the older targets are x86-64 levels")

DIGEST = """
import hashlib, numpy as np, fakelowp
from fakelowp.strategies import case_at

digest = hashlib.sha256()
def add(array):
    digest.update(np.where(array != array, 0, array).tobytes() + np.isnan(array).tobytes())

rng = np.random.default_rng(0)
x = rng.integers(0, 2**32, 100_003, np.uint32).view(np.float32)
for name in ("fp16", "bf16", "e4m3"):
    for mode in ("nearest_even", "up", "stochastic"):
        add(fakelowp.round(x, name, rounding=mode))
a, b = rng.normal(size=(2, 45, 45))
for profile in ("fp16", "fp16,fma=true", "nnpi", "fp32", "bf16", "h100", "fp16,rounding=stochastic,lanes=2",
                "mi300", "wormhole", "arm,format=bf16", "b200,format=nvfp4"):
    add(fakelowp.matmul(a, b, profile=profile))
for operator in ("Sigmoid", "SpatialBN", "LayerNorm", "SparseLengthsReduce", "Int8Quantize", "Conv", "Round"):
    for index in range(11):
        case = case_at(operator, 0, index)
        for output in fakelowp.run(case.graph, case.feeds, "emulator:nnpi").values():
            add(output)
print(digest.hexdigest())
"""

SHAPES = """
import sys, numpy as np, fakelowp
from fakelowp.graph.model import single_node

m, k, n = map(int, sys.argv[1:])
a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
assert (fakelowp.matmul(a, b, profile="fp16") == k).all()
for operator, feeds in (("Add", {"a": a, "b": a[:, :1]}), ("Softmax", {"a": a})):
    fakelowp.run(single_node(operator, feeds), feeds, "emulator:fp16")
"""


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def digest_on_this_cpu():
    return python(DIGEST)


@on_x86
def test_a_cpu_without_avx_f16c_or_fma_gives_the_same_bits(digest_on_this_cpu):
    assert python(DIGEST, FAKELOWP_CPU="x86-64") == digest_on_this_cpu


def test_the_vector_width_does_not_change_the_bits(digest_on_this_cpu):
    """LLVM splits vectors that are wider than the CPU's, so any machine can run AVX-512's layout."""
    width = 8 if current_target().width == 16 else 16
    setting = f"import fakelowp.kernels.target as t; t.Target.width = {width}\n"
    assert python(setting + DIGEST) == digest_on_this_cpu


@on_x86
def test_kernels_compile_for_avx512():
    target = Target(current_target().triple, "sapphirerapids", ("+avx2", "+f16c", "+fma", "+avx512f"))
    sums = load_profile("fp16").arithmetic().for_sums
    layout, truncating = Layout(3, *["float32"] * 3), Rounding(FP32, "toward_zero")
    assert jit.compile_object(
        products._generate, (layout, products.Summation(FP16, None, sums, sums)), target
    )
    assert jit.compile_object(
        tensor_cores._generate, (layout, tensor_cores.Core((FP16, FP16), truncating)), target
    )


def test_the_cache_serves_every_shape_and_survives_damage(tmp_path):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.o")}

    python(SHAPES, 3, 4, 5, FAKELOWP_CACHE_DIR=str(tmp_path))
    first = stamps()
    assert first
    for shape in ((1, 1, 1), (70, 333, 41)):
        python(SHAPES, *shape, FAKELOWP_CACHE_DIR=str(tmp_path))
    assert stamps() == first
    for path in first:
        path.write_bytes(path.read_bytes()[:200])
    python(SHAPES, 3, 4, 5, FAKELOWP_CACHE_DIR=str(tmp_path))
    assert all(path.stat().st_size > 200 for path in first)


def test_works_with_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()
    code = "import fakelowp; print(fakelowp.round(2049, 'fp16'))"
    assert python(code, FAKELOWP_CACHE_DIR=str(tmp_path / "file" / "cache")) == "2048.0\n"
