"""Builds the custom operators in this folder, calls them, and sweeps them against their baselines."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fakelowp import library


def build(name: str, folder: Path) -> Path:
    source, built = Path(__file__).with_name(f"{name}.c"), folder / f"{name}.so"
    compiler = os.environ.get("CC", "cc")
    subprocess.run(
        [compiler, "-O2", "-shared", "-fPIC", f"-I{library.INCLUDE}", source, "-o", built, "-lm"], check=True
    )
    return built


def show_calls(folder: Path) -> None:
    gemm, relu = library.load(build("gemm", folder)), library.load(build("relu", folder))
    a, b = np.array([[1, 2, 3], [4, 5, 6]], np.float32), np.array([[7], [8], [9]], np.float32)
    print("MyGemm:", gemm.MyGemm(a, b).tolist())

    counting = gemm.MyStatefulGemm.create(start=100)
    print("MyStatefulGemm's count:", [int(counting(a, b)[1]) for _ in range(3)])
    print("its gradients:", [each.tolist() for each in counting.backward(np.ones((2, 1), np.float32))])

    x = np.array([-2, -1, 1, 2], np.float32)
    print("MyRelu:", relu.MyRelu(x).tolist())
    watching = relu.MyStatefulRelu.create()
    print("MyStatefulRelu's peak:", [float(watching(x * scale)[1]) for scale in (1, 3, 2)])
    for seed in (1, 1, 2):
        print(f"MyNoisyRelu, seed {seed}:", relu.MyNoisyRelu(x, seed=seed))


def sweep(folder: Path, names: list[str], operators: list[str]) -> int:
    command = [sys.executable, "-m", "fakelowp", "sweep", *operators, "--examples=50", "--seed=0"]
    command += [f"--out={folder / operators[0]}", *(f"--library={folder / name}.so" for name in names)]
    sys.stdout.flush()
    return subprocess.run(command).returncode


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        show_calls(folder)
        print("\nThese four should equal their baselines, forward and backward.")
        sound = sweep(folder, ["gemm", "relu"], ["MyGemm", "MyStatefulGemm", "MyRelu", "MyStatefulRelu"])
        print("\nHalfMul has a planted fault, which the sweep should find.")
        build("half_mul", folder)
        faulty = sweep(folder, ["half_mul"], ["HalfMul"])
    if (sound, faulty) != (0, 1):
        sys.exit(f"the sweeps ended with the statuses {sound} and {faulty}, not 0 and 1")


if __name__ == "__main__":
    main()
