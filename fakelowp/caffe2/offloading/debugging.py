"""debug=True: a net and its graphs after each pass, as text and for Graphviz."""

import re
import shutil
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from google.protobuf import text_format

from fakelowp.backends import Backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.dumps import dump_root
from fakelowp.dumps.folders import appearing_whole
from fakelowp.files import write_file
from fakelowp.frontends.caffe2.steps import NetStep
from fakelowp.graph import Graph, Node
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import REWRITES

# Old tests pass debug=True in every one of thousands of examples.
MOST_CALLS_KEPT = 16
_LONGEST_VALUE = 80
_OURS = re.compile(r"\d{19,}-[0-9a-f]{8}-\w*")


class _Line(NamedTuple):
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    details: str


def keep_passes(
    name: str, passes: Mapping[str, Sequence[NetStep]], graphs: Sequence[Graph], backend: Backend
) -> None:
    listings = {title: list(map(_step_line, steps)) for title, steps in passes.items()}
    profile: Any = abilities_of(backend).profile
    for number, graph in enumerate(graphs):
        listings[f"onnxifi{number}_translated"] = list(map(_node_line, graph.nodes))
        asked = [each for each in REWRITES if profile and each in profile.rewrites]
        for count, title in enumerate(asked, 1):
            nodes = rewrite(graph, replace(profile, rewrites=tuple(asked[:count]))).nodes
            listings[f"onnxifi{number}_{title}"] = list(map(_node_line, nodes))
    root = dump_root() / "onnxifi-debug"
    label = re.sub(r"\W", "_", name, flags=re.ASCII)[:60]
    with appearing_whole(root / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}-{label}") as folder:
        for number, (title, lines) in enumerate(listings.items()):
            write_file(folder / f"{number:02}_{title}.txt", _text(lines))
            write_file(folder / f"{number:02}_{title}.dot", _dot(lines))
        write_file(folder / "backend.txt", f"{backend.name}\n")
    for old in sorted(path for path in root.iterdir() if _OURS.fullmatch(path.name))[:-MOST_CALLS_KEPT]:
        shutil.rmtree(old, ignore_errors=True)


def _step_line(step: NetStep) -> _Line:
    details = {}
    for argument in step.op.arg:
        if argument.ByteSize() > 4 * _LONGEST_VALUE or argument.name == "onnx_model":
            details[argument.name] = f"<{argument.ByteSize()} bytes>"
        else:
            text = text_format.MessageToString(argument, as_one_line=True)
            details[argument.name] = re.sub(r'^name: "[^"]*" ?|\b(?:[fis]|floats|ints|strings): ', "", text)
    return _Line(step.op.type, step.inputs, step.outputs, _details(details))


def _node_line(node: Node) -> _Line:
    pin = {"pinned": node.pinned} if node.pinned else {}
    return _Line(node.op, node.inputs, node.outputs, _details({**node.attributes, **pin}))


def _details(values: Mapping[str, Any]) -> str:
    return "; ".join(f"{name}={value!s:.{_LONGEST_VALUE}}" for name, value in values.items())


def _text(lines: Sequence[_Line]) -> str:
    return "".join(
        f"{', '.join(line.outputs)} = {line.op}({', '.join(line.inputs)})  {line.details}".rstrip() + "\n"
        for line in lines
    )


def _dot(lines: Sequence[_Line]) -> str:
    statements = []
    sources: dict[str, str] = {}
    for number, line in enumerate(lines):
        statements.append(f"op{number} [shape=box, label={_quoted(line.op)}]")
        for name in filter(None, line.inputs):
            if name not in sources:
                sources[name] = f"input{len(statements)}"
                statements.append(f"{sources[name]} [shape=plaintext, label={_quoted(name)}]")
            label = f" [label={_quoted(name)}]" if sources[name].startswith("op") else ""
            statements.append(f"{sources[name]} -> op{number}{label}")
        sources.update(dict.fromkeys(line.outputs, f"op{number}"))
    return "digraph {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
