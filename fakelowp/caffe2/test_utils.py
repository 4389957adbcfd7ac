"""caffe2.python.fakelowp.test_utils."""

import re
import shlex
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp.backends.protocol import abilities_of
from fakelowp.caffe2.offloading.operator import OnnxifiOperator
from fakelowp.deadlines import hypothesis_context
from fakelowp.dumps import dump_root, new_folder
from fakelowp.errors import unknown
from fakelowp.files import write_file
from fakelowp.float_flags import default_flags
from fakelowp.frontends.caffe2.blobs import Int8Tensor, to_tensors
from fakelowp.frontends.tensor_files import write_tensors
from fakelowp.graph import Tensors
from fakelowp.profiles.formats import FP16

__all__ = ["compute_ulp_error", "print_test_debug_info"]

_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Tanh": np.tanh,
}


@default_flags
def compute_ulp_error(opname: str, xvec: Any, y_nnpi: Any) -> np.ndarray:
    """The signed distance of each result from the true function, in fp16 steps at the true value."""
    if opname not in _FUNCTIONS:
        raise unknown("function", opname, _FUNCTIONS)
    with np.errstate(over="ignore"):
        truth = _FUNCTIONS[opname](np.asarray(xvec, np.float64))
    _, exponent = np.frexp(np.maximum(np.abs(truth), FP16.smallest_normal))
    return (y_nnpi - truth) / np.ldexp(1.0, exponent - 1 - FP16.mantissa_bits)


def print_test_debug_info(testname: str, items_dict: Mapping[str, Any]) -> None:
    """Prints the items, and writes them in full to debug_operator_onnxifi_<testname>.txt.

    A folder among the dumps gets them as arrays.npz too, with the last Onnxifi run. Under
    Hypothesis only the shrunk example is written, since writing every large one would take minutes.
    """
    if (context := hypothesis_context()) and not context.is_final:
        return
    for key, value in items_dict.items():
        print(key, value)
    with np.printoptions(threshold=sys.maxsize):
        text = "".join(f"{key}\n{value}\n" for key, value in items_dict.items())
    name = "debug_operator_onnxifi_" + re.sub(r"[^\w.-]", "_", str(testname))
    folder = _folder(name, dump_root())
    for place in (Path(), folder):
        write_file(place / f"{name}.txt", text)
    write_tensors(folder / "arrays.npz", _arrays(items_dict))
    print(f"These values are in {folder / 'arrays.npz'}")
    _keep_last_run(folder)


@cache
def _folder(name: str, root: Path) -> Path:
    """One for each test and process, so that parallel runs never collide."""
    return new_folder(name)


def _arrays(items: Mapping[str, Any]) -> Tensors:
    blobs = {}
    for key, value in items.items():
        try:
            blob = value if isinstance(value, Int8Tensor) else np.asarray(value)
        except ValueError:
            continue  # ragged; like text, it is in the text file only
        if isinstance(blob, Int8Tensor) or blob.dtype.kind in "biuf":
            blobs[str(key)] = blob
    return to_tensors(blobs)


def _keep_last_run(folder: Path) -> None:
    if not (run := OnnxifiOperator.last_run):
        return
    model, inputs, backend = folder / "model.onnx", folder / "inputs.npz", run.backend.name
    write_file(model, run.graph.to_onnx().SerializeToString())
    write_tensors(inputs, run.feeds)
    if profile := abilities_of(run.backend).profile:
        write_file(folder / "profile.toml", profile.to_toml())
    command = ["fakelowp", "check", str(model), "--inputs", str(inputs), "--backend", backend]
    print(
        f"To check the last Onnxifi run against another backend:\n  {shlex.join(command)} --against reference"
    )
