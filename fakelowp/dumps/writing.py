"""Writes a dump's folder. docs/dumps.md defines the format."""

import tomllib
from pathlib import Path
from typing import Any

from fakelowp.dumps.folders import appearing_whole, dump_root, unique_name
from fakelowp.dumps.record import Dump, Side
from fakelowp.dumps.reproducer import write_reproducer
from fakelowp.dumps.wording import replay_command
from fakelowp.files import file_sha256
from fakelowp.frontends.tensor_files import write_tensors
from fakelowp.graph.export import save_onnx
from fakelowp.printing import to_json
from fakelowp.profiles import Profile

VERSION = 1
MANIFEST = "dump.json"
MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
SUMMARY = "summary.txt"
STDERR = "stderr.txt"


def write_dump(dump: Dump, parent: Path | None = None, name: str | None = None) -> Path:
    """Writes a new folder, whole or not at all, and returns its absolute path."""
    operators = dict.fromkeys(node.op for node in dump.graph.nodes)
    label = "-".join(operators) if len(operators) <= 3 else dump.graph.name
    folder = (parent or dump_root()).absolute() / (name or unique_name(label))
    arrays = {
        "inputs": dump.feeds,
        "actual": dump.actual,
        "expected": dump.expected,
        "output-gradients": dump.output_gradients,
        "trial-inputs": dump.trials.inputs if dump.trials else None,
        "trial-outputs": dump.trials.outputs if dump.trials else None,
    }
    present = {f"{stem}.npz": tensors for stem, tensors in arrays.items() if tensors is not None}
    command = replay_command(dump, folder)
    manifest = {
        "version": VERSION,
        "verdict": dump.verdict,
        "replay": command,
        "seed": dump.seed,
        "criterion": {"name": str(dump.criterion), "profile": profile_record(dump.criterion.profile)},
        "blames_against": dump.blames_against,
        "explanation": dump.explanation,
        "matches": dump.matches,
        "figures": dump.figures,
        "backend": _side(dump.backend),
        "against": _side(dump.against),
        "placement": dump.placement,
        "versions": dump.versions,
        "libraries": dump.libraries,
        "arrays": list(present),
    }
    texts = {
        SUMMARY: f"{dump.summary}\n\nTo run it again, wherever this folder now is:\n  {command}\n",
        STDERR: dump.stderr,
    }
    with appearing_whole(folder) as scratch:
        save_onnx(dump.graph, scratch / MODEL)
        manifest["model_sha256"] = file_sha256(scratch / MODEL)
        if (scratch / WEIGHTS).exists():
            manifest["weights_sha256"] = file_sha256(scratch / WEIGHTS)
        write_reproducer(dump, scratch)
        texts[MANIFEST] = to_json(manifest) + "\n"
        for file, tensors in present.items():
            write_tensors(scratch / file, tensors)
        for file, text in texts.items():
            if text:
                (scratch / file).write_bytes(text.encode(errors="backslashreplace"))
    return folder


def _side(side: Side) -> dict[str, Any]:
    return {
        "name": side.name,
        "versions": side.versions,
        "profile": profile_record(side.profile),
        "fallback": side.fallback and _side(side.fallback),
    }


def profile_record(profile: Profile | None) -> dict[str, Any] | None:
    return {"name": profile.name, "settings": tomllib.loads(profile.to_toml())} if profile else None
