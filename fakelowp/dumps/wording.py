"""What reports say of a dump: its case, and the command that replays it."""

import shlex
from pathlib import Path

import numpy as np

from fakelowp.backends.answers import is_answer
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
    """The nodes, the inputs, and what came of them. Of a model, it leaves out the nodes and the weights."""
    nodes, constants = dump.graph.nodes, dump.graph.constants
    is_small = len(nodes) <= _MOST_NODES
    given = [f"{name}: {_tensor_text(array)}" for name, array in dump.feeds.items()]
    if len(given) + len(constants) <= _MOST_TENSORS:
        given += [f"{name} (constant): {_tensor_text(array)}" for name, array in constants.items()]
    elif constants:
        given = [*given[:_MOST_TENSORS], f"and {len(constants):,} constants"]
    case = "; ".join(map(node_text, nodes)) if is_small else f"{len(nodes):,} nodes"
    return [
        one_line(line) for line in (f"Case: {case}", *(f"  {each}" for each in (*given, *_outcome(dump))))
    ]


def _outcome(dump: Dump) -> list[str]:
    """The first output that failed. Of a long one, its worst element."""
    sides = (dump.expected, dump.actual) if dump.blames_against else (dump.actual, dump.expected)
    got, expected = (side or {} for side in sides)
    name = next((name for name in expected if not _figure(dump, name, "ok")), None)
    if name is None:
        return []
    pair = {label: side[name] for label, side in (("got", got), ("expected", expected)) if name in side}
    worst, size = _figure(dump, name, "worst"), expected[name].size
    is_alike = len({array.shape for array in pair.values()}) < len(pair)
    if is_alike and size > _MOST_VALUES and isinstance(worst, int) and 0 <= worst < size:
        at = [*map(int, np.unravel_index(worst, expected[name].shape))]
        return [
            f"{label} {name}{at} = {_value_text(x[*at])}, in {x.dtype}{list(x.shape)}"
            for label, x in pair.items()
        ]
    return [f"{label} {name}: {_tensor_text(array)}" for label, array in pair.items()]


def _figure(dump: Dump, output: str, key: str) -> object:
    """None if the dump, which may be old or edited, lacks it."""
    found: object = dump.figures
    for each in ("outputs", output, key):
        found = found.get(each) if isinstance(found, dict) else None
    return found


def node_text(node: Node) -> str:
    attributes = (f"{name}={value!s:.60}" for name, value in node.attributes.items())
    return f"{', '.join(node.outputs)} = {node.op}({', '.join([*node.inputs, *attributes])})"


def _tensor_text(array: np.ndarray) -> str:
    text, flat = f"{array.dtype}{list(array.shape)}", array.reshape(-1)
    if _MOST_VALUES < flat.size <= _MOST_SCANNED and flat.tobytes() == flat[:1].tobytes() * flat.size:
        return f"{text}, all {_value_text(flat[0])}"
    values = [*map(_value_text, flat)] if flat.size <= _MOST_VALUES else [*map(_value_text, flat[:3]), "..."]
    return f"{text} = {', '.join(values)}" if values else text


def _value_text(value: np.generic) -> str:
    return f"{float(value.item()):.9g}" if format_of(value.dtype) else str(value)


def replay_command(dump: Dump, folder: Path) -> str:
    """It names the plug-ins and libraries, which a dump never loads by itself."""
    words = ["fakelowp", "replay", str(folder)]
    sides = {"--backend": dump.backend, "--against": dump.against, "--fallback": dump.backend.fallback}
    for flag, side in sides.items():
        if side and not (side.engine or is_answer(side.name) or is_safe_from_data(side.name)):
            words += [flag, side.name]
    return shlex.join([*words, *(word for path in dump.libraries for word in ("--library", path))])
