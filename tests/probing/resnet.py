"""ResNet-18 in fp16, for a real backend and its probed profile."""

from dataclasses import replace

import numpy as np

from fakelowp.backends import load_backend
from fakelowp.backends.converting import convert
from fakelowp.frontends import load_model
from fakelowp.probing.evidence import differing
from tests.real_models import real_model

OPERATORS = ("MatMul", "Gemm", "Conv", "ReduceMean", "MaxPool", "BatchNormalization", "Add", "Relu")


def differing_logits(backend, profile, side=224):
    """How many of the 1,000 logits differ, for an image that is cropped to `side`."""
    graph, feeds = load_model(*real_model("resnet18"))
    feeds = {name: image[..., :side, :side].astype(np.float16) for name, image in feeds.items()}
    graph = _folded(convert(graph, np.dtype(np.float16)).bound_to(feeds))
    (actual,), (emulated,) = (
        load_backend(each).compile(graph)(feeds).values() for each in (backend, profile)
    )
    assert len(np.unique(actual[np.isfinite(actual)])) > 500
    return int(differing(actual, emulated).sum())


def _folded(graph):
    """The export makes each Conv's zero bias by expanding a Shape, which TVM cannot import."""
    nodes = tuple(node for node in graph.nodes if graph.constant_names.isdisjoint(node.outputs))
    made = {name for node in nodes for name in node.inputs} & graph.constant_names - graph.constants.keys()
    values = load_backend("reference:fp16").compile(graph.pruned(sorted(made)))({})
    return replace(graph, nodes=nodes, constants={**graph.constants, **values}).pruned()
