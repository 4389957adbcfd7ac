"""Finds the nodes that do the same job in repeated layers, from the graph's structure."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

from fakelowp.graph import Graph, Node
from fakelowp.records import Trait
from fakelowp.scanning.measures import is_float

_CARRIES = Trait.MOVES | Trait.CASTS


def all_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            yield from all_graphs(subgraph)


def readers_of(graph: Graph) -> dict[Node, set[Node]]:
    """The nodes that compute on each node's results, looking through moves and casts."""
    of_tensor, result = defaultdict[str, set[Node]](set), {}
    for node in reversed(graph.nodes):
        result[node] = set[Node]().union(*(of_tensor[name] for name in node.outputs if name))
        for name in () if node.has(Trait.READS_SHAPE) else node.inputs:
            of_tensor[name] |= result[node] if node.has(_CARRIES) else {node}
    return result


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def first_alike(model: Graph, by_weights: bool = False) -> dict[str, str]:
    """For each node's name, that of the first with its operator and its readers' operators.

    The last of a stack of layers has other readers. It is known by what it reads instead, if it lies in a
    numbered module or gives an output.
    """
    first, firsts = dict[str, str](), dict[Hashable, str]()
    for graph in all_graphs(model):
        readers, sources = readers_of(graph), defaultdict[Node, set[str]](set)
        sizes = {name: array.size for name, array in graph.constants.items() if is_float(array)}
        for node in graph.nodes:
            weights = [sizes[name] for name in node.inputs if name in sizes]
            if node.has(_CARRIES) and weights and node.outputs[0] in graph.constant_names:
                sizes[node.outputs[0]] = weights[0]
            for reader in () if node.has(_CARRIES) else readers[node]:
                sources[reader].add(node.op)
            place = without_numbers(node.module or node.name.rpartition("/")[0])
            job = node.op, len(set(node.inputs)), *(weights if by_weights else ())
            forward = job, frozenset(each.op for each in readers[node])
            backward = job, frozenset(sources[node]), place
            is_last = "*" in place or not readers[node]
            first[node.name] = firsts.get(forward) or (is_last and firsts.get(backward)) or node.name
            firsts.setdefault(forward, first[node.name])
            firsts.setdefault(backward, first[node.name])
    return first
