"""What reports say of a dump: its case, and the command that replays it."""

import shlex
from pathlib import Path

import numpy as np

from fakelowp.backends.loading import is_safe_from_data
from fakelowp.dumps.record import Dump
from fakelowp.graph import Node
from fakelowp.printing import one_line
from fakelowp.profiles.formats import format_of

_MOST_NODES = 4
_MOST_TENSORS = 8
_MOST_VALUES = 6
_MOST_SCANNED = 2**20  # a model's weights are not worth copying to see if they are all equal


def describe_case(dump: Dump) -> list[str]:
    """The nodes and the given tensors of a small case, as a shrunk one is. Nothing for a large one."""
    nodes, tensors = dump.graph.nodes, {**dump.feeds, **dump.graph.constants}
    if len(nodes) > _MOST_NODES or len(tensors) > _MOST_TENSORS:
        return []
    given = [f"  {name}: {_tensor_text(array)}" for name, array in tensors.items()]
    return [one_line(line) for line in (f"Case: {'; '.join(map(_node_text, nodes))}", *given)]


def _node_text(node: Node) -> str:
    attributes = (f"{name}={value!s:.60}" for name, value in node.attributes.items())
    return f"{', '.join(node.outputs)} = {node.op}({', '.join([*node.inputs, *attributes])})"


def _tensor_text(array: np.ndarray) -> str:
    text, flat = f"{array.dtype}{list(array.shape)}", array.reshape(-1)
    if _MOST_VALUES < flat.size <= _MOST_SCANNED and flat.tobytes() == flat[:1].tobytes() * flat.size:
        return f"{text}, all {_value_text(flat[0])}"
    return f"{text} = {', '.join(map(_value_text, flat))}" if 0 < flat.size <= _MOST_VALUES else text


def _value_text(value: np.generic) -> str:
    return f"{float(value.item()):.9g}" if format_of(value.dtype) else str(value)


def replay_command(dump: Dump, folder: Path) -> str:
    """It names the plug-ins and libraries, which a dump never loads by itself."""
    words = ["fakelowp", "replay", str(folder)]
    sides = {"--backend": dump.backend, "--against": dump.against, "--fallback": dump.backend.fallback}
    for flag, side in sides.items():
        if side and not (side.engine or is_safe_from_data(side.name)):
            words += [flag, side.name]
    return shlex.join([*words, *(word for path in dump.libraries for word in ("--library", path))])
