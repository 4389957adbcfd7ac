"""Adds to a dump the script that runs it on the runtime alone, and the files that the script reads."""

import json
import shutil
from pathlib import Path
from typing import Any

from fakelowp.backends import reproduce
from fakelowp.backends.converting import convert
from fakelowp.backends.loading import Spec
from fakelowp.backends.runtime import declared_feeds
from fakelowp.dumps.record import Dump
from fakelowp.errors import Error
from fakelowp.frontends.onnx_downgrades import OLDEST_OPSET, at_own_opset
from fakelowp.frontends.tensor_files import write_tensors
from fakelowp.graph.export import MAX_INLINE_BYTES, weight_bytes
from fakelowp.graph.schemas import NEWEST_OPSET
from fakelowp.profiles import parse_format


def write_reproducer(dump: Dump, folder: Path) -> None:
    """Writes none where no one runtime ran the whole case forward."""
    side = dump.against if dump.blames_against else dump.backend
    name = side.name.partition(",")[0]
    if not hasattr(reproduce, f"on_{name}") or side.fallback or dump.output_gradients:
        return
    format = dict(Spec.parse(side.name).options).get("format")
    graph = convert(dump.graph, parse_format(format).dtype) if format else dump.graph  # type: ignore[arg-type]
    arrays = declared_feeds(graph, dump.feeds)
    stems = ("actual", "expected")[:: -1 if dump.blames_against else 1]
    case: dict[str, Any] = {
        "runtime": name,
        "settings": side.versions,
        "model": "model.onnx",
        "inputs": "inputs",
    }
    if name == "torch":
        arrays |= graph.constants
        try:
            from fakelowp.backends.pytorch import Torch

            case["program"] = Torch().calls_for(graph, arrays, pretend=dump.verdict != "wrong answer")
        except (Error, ImportError):
            return
    elif format or graph.opset:
        model = at_own_opset(graph, range(OLDEST_OPSET, NEWEST_OPSET + 1))
        if (
            weight_bytes(model) <= MAX_INLINE_BYTES
            and (data := model.SerializeToString()) != (folder / "model.onnx").read_bytes()
        ):
            (folder / "reproduce.onnx").write_bytes(data)
            case["model"] = "reproduce.onnx"
    if any(name not in dump.feeds or x.dtype != dump.feeds[name].dtype for name, x in arrays.items()):
        write_tensors(folder / "reproduce.npz", arrays)
        case["inputs"] = "reproduce"
    case |= {
        "names": [*arrays],
        "outputs": [*dict.fromkeys(graph.outputs)],
        "recorded": stems[0],
        "expected": stems[1],
    }
    (folder / "reproduce.json").write_text(json.dumps(case, default=dict) + "\n", "utf-8")
    shutil.copyfile(reproduce.__file__, folder / "reproduce.py")
