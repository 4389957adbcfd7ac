"""Which of a model's operators the engines have."""

from collections import defaultdict
from collections.abc import Iterable

from fakelowp.graph.model import Node
from fakelowp.graph.movement import INTEGER_OPERATORS, MOVES, PREDICATES
from fakelowp.operators import COMPUTING

BUILT_IN = frozenset({"Cast", "CastLike", *MOVES, *PREDICATES, *INTEGER_OPERATORS, *COMPUTING})


def is_built_in(node: Node) -> bool:
    reduces = node.op.startswith("Scatter") and node.attributes.get("reduction", "none") != "none"
    return not node.domain and node.op in BUILT_IN and not reduces


def list_by_operator(nodes: Iterable[Node]) -> str:
    """Such as "LSTM ('rnn' and 2 more), com.microsoft.FastGelu ('gelu')"."""
    names = defaultdict(list)
    for node in nodes:
        names[f"{node.domain}.{node.op}" if node.domain else node.op].append(node.name)
    return ", ".join(
        f"{op} ({first!r}{f' and {len(others)} more' if others else ''})"
        for op, (first, *others) in sorted(names.items())
    )
