"""A model with the inputs to judge it on."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends import is_caffe2, load_model
from fakelowp.frontends.feeds import by_name, is_torch
from fakelowp.graph import Graph, Tensors


@dataclass(frozen=True)
class Sample:
    graph: Graph  # the same object for all samples, except a torch module's or a net's at other shapes
    feeds: Tensors


def load_samples(model: Any, feeds: Any, init_net: Any = None) -> list[Sample]:
    """A list holds several samples. Anything else is one."""
    is_several = isinstance(feeds, list) and not any(
        isinstance(each, numbers.Number | list) for each in feeds
    )
    if feeds is None or (is_several and not feeds):
        raise Error("give at least one sample of inputs")
    samples: list[Sample] = []
    graphs: dict[object, Graph] = {}
    is_net = is_caffe2(model, init_net)
    for given in map(by_name, feeds if is_several else [feeds]):
        key = _signature(given) if is_net or is_torch(model, "Module") else None
        if key in graphs and not is_net:  # a net's front end renames and converts its feeds
            graph, tensors = load_model(graphs[key], _tensors_of(given) if key else given)
        else:
            graph, tensors = load_model(model, given, init_net)
        if len(tensors) == len(_tensors_of(given)):  # else the graph has feeds built in, or splits them up
            graph = graphs.setdefault(key, graph)
        samples.append(Sample(graph, tensors))
    return samples


def _tensors_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if hasattr(value, "shape")}


def _signature(given: dict[str, Any]) -> object:
    """What the graph of a module or a net is specialised to."""
    return tuple(
        (name, (np.shape(value), str(value.dtype)) if hasattr(value, "shape") else repr(value))
        for name, value in given.items()
    )
