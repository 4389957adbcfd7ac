"""Within 200 examples, a sweep meets the shapes at which kernels tile and take other paths."""

import tracemalloc

import numpy as np
import pytest

import fakelowp
from fakelowp.comparison.bound import judge
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import DEFAULT
from fakelowp.strategies.shrinking import complexity, shrink
from tests.checking.cases import normal
from tests.reference.running import one_node

PATHS = {
    "MatMul": [
        lambda x, b: x.ndim > 1 and x.shape[-2] >= 128 and b.shape[-1] >= 256,
        lambda x, b: x.size == x.shape[-1] >= 4096 and b.ndim > 1 and b.shape[-1] >= 64,
    ],
    "Conv": [
        lambda x, w, *_: w.shape[2:] == (3, 3) and min(w.shape[:2]) >= 64,
        lambda x, w, *_: w.shape[1] == 1 and len(w) >= 32,
        lambda x, w, *_: x.shape[-1] >= 96 and w.shape[-1] >= 3,
    ],
    "Attention": [
        lambda q, k, *_: k.ndim == 4 and k.shape[2] > 1024,
        lambda q, k, *_: q.ndim == 4 and q.shape[2] >= 128 and q.shape[3] >= 64,
        lambda q, k, *_: q.ndim == 4 and q.shape[1] >= 4 * k.shape[1],
    ],
    "Softmax": [lambda x: max(x.shape) >= 32000, lambda x: x.size > 2**18],
    "LayerNormalization": [lambda x, *_: x.shape[-1] >= 768 and x.size >= 64 * x.shape[-1]],
}


@pytest.mark.parametrize("operator", PATHS)
def test_each_path_is_met(operator):
    unmet = PATHS[operator]
    for index in range(11, 200, 5):
        case = case_at(operator, 0, index)
        inputs = [case.tensors[name] for name in case.graph.nodes[0].inputs if name]
        if not (unmet := [path for path in unmet if not path(*inputs)]):
            return
    pytest.fail(f"never met: {[PATHS[operator].index(path) for path in unmet]}")


def test_a_real_size_shrinks_to_the_edge_of_its_fault():
    case = case_at("Relu", 0, 16)
    smallest = shrink(case, lambda each: max(each.feeds["x"].shape) > 16, lambda _: {}, tries=200)
    assert complexity(smallest) == (1, 17)


def test_the_bound_of_a_convolution_works_in_tiles():
    graph, feeds = one_node("Conv", normal(1, 32, 96, 96), normal(32, 32, 3, 3), pads=(1, 1, 1, 1))
    outputs = fakelowp.run(graph, feeds, "emulator:fp32")
    tracemalloc.start()
    try:
        assert judge(graph, feeds, outputs)["y"].ok.all()
        assert tracemalloc.get_traced_memory()[1] < 100 * np.float32().itemsize * 32 * 96 * 96
    finally:
        tracemalloc.stop()


def test_nearly_every_operator_has_large_cases():
    def is_small(operator):
        cases = (case_at(operator, 0, index) for index in range(11, 40, 5))
        return all(sum(x.size for x in case.tensors.values()) < 2**13 for case in cases)

    assert set(filter(is_small, DEFAULT)) <= {
        "AffineGrid",
        "CumProd",
        "Int8Conv",
        "NonMaxSuppression",
        "QLinearConv",
    }
