"""Builds the Exp and Log backend, and partitions log(exp(a + b)) with it in several ways."""

import os
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx.parser

import fakelowp
from fakelowp import library

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    log_exp (float[rows, columns] a, float[rows, columns] b) => (float[rows, columns] y) {
        total = Add(a, b)
        power = Exp(total)
        y = Log(power)
    }
""")
FEEDS = {"a": np.array([[1, 2], [3, 4]], np.float32), "b": np.full((2, 2), 0.25, np.float32)}


def show(label: str, partitioned) -> None:
    (y,) = fakelowp.run(partitioned, FEEDS, "reference:fp32").values()
    (baseline,) = fakelowp.run(MODEL, FEEDS, "reference:fp32").values()
    np.testing.assert_array_equal(y, baseline)
    taken = [[node.op for node in subgraph.nodes] for subgraph in partitioned.subgraphs]
    print(f"{label:<18} takes {taken!s:<17} y = {y.tolist()}")


def torch_module():
    import torch

    class LogExp(torch.nn.Module):
        def forward(self, a, b):
            return torch.log(torch.exp(a + b))

    return LogExp().eval()


def main(folder: Path) -> None:
    source, built = Path(__file__).with_name("exp_log.c"), folder / "exp_log.so"
    flags = ["-O2", "-shared", "-fPIC", f"-I{library.INCLUDE}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built, "-lm"], check=True)
    library.load(built)

    partitioned = library.partition(MODEL, "exp_log", FEEDS)
    show("with shapes", partitioned)
    show("without shapes", library.partition(MODEL, "exp_log"))
    show("with reject=true", library.partition(MODEL, "exp_log,reject=true", FEEDS))
    if find_spec("torch"):
        show("from an nn.Module", library.partition(torch_module(), "exp_log", FEEDS))
    partitioned.save(folder / "partitioned.onnx")
    show("saved and loaded", library.load_partitioned(folder / "partitioned.onnx"))
    print("as a backend:", fakelowp.run(MODEL, FEEDS, "exp_log,fallback=reference:fp32").placement)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
