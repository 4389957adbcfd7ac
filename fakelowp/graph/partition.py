"""The one partitioner: splits nodes between a backend and its fallback, as Caffe2's ONNXIFI pass does."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, Protocol, TypeVar

from fakelowp.graph.model import Graph
from fakelowp.graph.nodes import Node, TensorType
from fakelowp.graph.precision import is_mixed


class Wired(Protocol):
    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def outputs(self) -> Sequence[str]: ...


Item = TypeVar("Item", bound=Wired)


@dataclass(frozen=True)
class Part(Generic[Item]):
    nodes: tuple[Item, ...]
    taken: bool  # by the backend; otherwise it is the fallback's


def partition(
    nodes: Iterable[Item],
    takes: Callable[[Item], bool],
    review: Callable[[tuple[Item, ...]], bool] | None = None,
) -> list[Part[Item]]:
    """Parts in running order, alternately taken and not. `nodes` are topological and write each name once.

    Waves alternate, beginning with one that is not taken, and each holds every node of its kind whose
    inputs are ready. A part reads only from earlier parts, so there is never a cycle. A taken wave
    that `review` rejects joins its neighbours.
    """
    waves: defaultdict[int, list[Item]] = defaultdict(list)
    written_in: dict[str, int] = {}
    for node in nodes:
        ready = max((written_in.get(name, 0) for name in node.inputs if name), default=0)
        wave = ready + (ready % 2 != bool(takes(node)))
        waves[wave].append(node)
        written_in.update(dict.fromkeys(node.outputs, wave))

    def is_taken(wave: int) -> bool:
        return wave % 2 == 1 and (review is None or bool(review(tuple(waves[wave]))))

    return [
        Part(tuple(node for wave in neighbours for node in waves[wave]), taken)
        for taken, neighbours in groupby(sorted(waves), is_taken)
    ]


def boundary(nodes: Sequence[Wired], uses: Mapping[str, int]) -> tuple[list[str], list[str]]:
    """What `nodes` read from outside, and what they write that is read outside.

    `uses` counts the reads of each name in the whole graph, its outputs included. A node whose results
    nobody reads contributes its first, so that it still runs.
    """
    reads = Counter(name for node in nodes for name in node.inputs if name)
    written: set[str] = set()
    outputs = []
    for node in nodes:
        names = [name for name in node.outputs if name]
        written.update(names)
        is_read = any(uses.get(name) for name in names)
        outputs += [name for name in names if uses.get(name, 0) > reads[name]] if is_read else names[:1]
    return [name for name in reads if name not in written], outputs


def cutter(graph: Graph) -> Callable[[Sequence[Node]], Graph]:
    """A function that makes a graph of some of `graph`'s nodes, in time proportional to their number."""
    mixed = is_mixed(graph)

    def cut(nodes: Sequence[Node]) -> Graph:
        reads, outputs = boundary(nodes, graph.uses)
        return Graph(
            tuple(nodes),
            {name: graph.types.get(name, TensorType()) for name in reads if name not in graph.constants},
            tuple(outputs),
            {name: graph.constants[name] for name in reads if name in graph.constants},
            graph.name,
            mixed,
            opset=graph.opset,
        )

    return cut
