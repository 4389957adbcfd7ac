"""Our translations for torch, Caffe2 and MXNet keep a node's meaning, even where sweeps seldom go."""

import numpy as np
import pytest

import fakelowp
from fakelowp.graph.model import single_node
from tests.backends.real import real_backend


def odd_window(op, random):
    """Strides and pads may exceed the kernel."""
    rank = int(random.integers(1, 4))

    def each(low, high, count=rank):
        return tuple(random.integers(low, high + 1, count).tolist())

    kernel = each(1, 3)
    feeds = {"x": random.integers(-9, 10, (1, 2, *each(1, 6))).astype(np.float32)}
    attributes = {"kernel_shape": kernel, "strides": each(1, 4)}
    pads = each(0, 2) * 2 if random.integers(2) else each(0, 2, 2 * rank)
    mode = random.choice(["SAME_UPPER", "SAME_LOWER", "VALID", "", "", "", ""])
    attributes |= {"auto_pad": str(mode)} if mode else {"pads": pads}
    if not random.integers(3):
        attributes["dilations"] = each(1, 2)
    if op.endswith("Pool"):
        attributes["ceil_mode"] = int(not mode and random.integers(2))
    else:
        feeds["w"] = random.integers(-3, 4, (2, 2, *kernel)).astype(np.float32)
    if op == "AveragePool":
        attributes["count_include_pad"] = int(random.integers(2))
    return single_node(op, feeds, **attributes), feeds


@pytest.mark.parametrize("name", ["torch,isolate=false", "caffe2", "mxnet"])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "Conv", "ConvTranspose"])
def test_odd_windows(name, op):
    backend, random, ran = real_backend(name), np.random.default_rng(0), 0
    for _ in range(200):
        graph, feeds = odd_window(op, random)
        try:
            want = fakelowp.run(graph, feeds, "exact")["y"]
            got = fakelowp.run(graph, feeds, backend)["y"]
        except fakelowp.Error as error:
            assert type(error) in (fakelowp.Error, fakelowp.Unsupported), graph.nodes[0].attributes
            continue
        defined = np.isfinite(want)  # a window of padding alone has no maximum or mean
        assert got.shape == want.shape, graph.nodes[0].attributes
        np.testing.assert_allclose(got[defined], want[defined], 1e-5, 1e-5, err_msg=repr(graph.nodes[0]))
        ran += 1
    assert ran >= 10


def test_a_window_that_would_start_in_our_padding_is_not_torchs_fault():
    feeds = {"x": np.ones((1, 1, 3, 1), np.float16)}
    placing = {"kernel_shape": (2, 2), "strides": (3, 2), "pads": (1, 1, 0, 1), "ceil_mode": 1}
    graph = single_node("AveragePool", feeds, count_include_pad=1, **placing)
    assert fakelowp.check(graph, feeds, real_backend("torch,isolate=false")).ok


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceL1"])
def test_integers_that_torch_lacks_are_unsupported(op):
    feeds = {"x": np.ones((2, 2), np.int32)}
    with pytest.raises(fakelowp.Unsupported):
        fakelowp.run(single_node(op, feeds), feeds, real_backend("torch,isolate=false"))
