"""PyTorch against MXNet, and MXNet's extension libraries."""

import runpy
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import fakelowp
from fakelowp.backends.registry import legacy_python
from fakelowp.checking import Verdict, examine
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from fakelowp.strategies import case_at
from tests.backends.real import real_backend, sweep
from tests.shared_material import ROOT, require

EXAMPLES = ROOT / "examples" / "frameworks"


def test_the_comparison_passes_forward_and_backward(capsys):
    real_backend("torch"), real_backend("mxnet")
    assert runpy.run_path(str(EXAMPLES / "torch_vs_mxnet.py"))["main"](["--small"]) == 0
    report = capsys.readouterr().out
    assert report.count(": Pass (torch against mxnet, criterion bound+noise)") == 5
    assert report.count("x.grad: largest difference") == report.count("weight.grad: largest difference") == 5
    assert "running_var: largest difference" in report


@pytest.mark.parametrize(
    ("name", "statistics"), [("torch", [8, 4]), ("mxnet", [8, 4]), ("onnxruntime", [8, 4]), ("tvm", [4, 2])]
)
def test_running_statistics(name, statistics):
    """The batch has mean 2 and variance 1. TVM is wrong: it takes ONNX's momentum for torch's."""
    values = {"x": [[1], [3]], "scale": [1], "bias": [0], "mean": [10], "var": [5]}
    feeds = {key: np.float32(value) for key, value in values.items()}
    graph = single_node("BatchNormalization", feeds, ("y", "m", "v"), training_mode=1, momentum=0.75)
    graph = replace(graph, inputs={"x": graph.inputs["x"]}, constants={k: feeds[k] for k in list(feeds)[1:]})
    program = real_backend(name).compile(graph)
    for _ in range(2):  # nothing is kept from one run to the next
        results = program(feeds)
        assert [results["m"].item(), results["v"].item()] == pytest.approx(statistics)


@pytest.mark.parametrize("op", ["Gemm", "MatMul", "Conv", "PRelu", "BatchNormalization", "Softmax", "MLP"])
def test_gradients_of_the_two_agree(op):
    torch, mxnet, compared = real_backend("torch"), real_backend("mxnet"), 0
    for i in range(12):
        case, rng = case_at(op, 2, i, dtype="fp32"), np.random.default_rng(i)
        graph = case.graph.pruned(case.graph.outputs[:1])
        if not all(side.supports(node, graph) for side in (torch, mxnet) for node in graph.nodes):
            continue
        feeds = {
            name: rng.uniform(0.5, 2, type.shape).astype(type.dtype) for name, type in graph.inputs.items()
        }
        constants = {
            name: rng.uniform(0.5, 2, a.shape).astype(a.dtype) for name, a in graph.constants.items()
        }
        first = next(iter(feeds))
        feeds[first] -= 1
        graph = Graph(graph.nodes, graph.inputs, graph.outputs, constants)
        given = {name: rng.standard_normal(graph.types[name].shape, np.float32) for name in graph.outputs}
        ours, theirs = torch.abilities.gradients(graph, feeds, given), mxnet.gradients(graph, feeds, given)
        assert ours.keys() == theirs.keys()
        for name, gradient in ours.items():
            slack = 1e-3 * np.abs(gradient).max(initial=1)
            np.testing.assert_allclose(theirs[name], gradient, 1e-3, slack, strict=True)
        compared += ours[first].any()
    assert compared >= 3


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    real_backend("mxnet")
    require(shutil.which("g++"), "needs g++")
    code = "import importlib.util as u; print(u.find_spec('mxnet').submodule_search_locations[0])"
    mxnet = subprocess.check_output([legacy_python(), "-E", "-c", code], text=True).strip()
    library = tmp_path_factory.mktemp("extension") / "libtanh.so"
    sources = EXAMPLES / "mxnet_extension.cc", f"{mxnet}/src/lib_api.cc"
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{mxnet}/include", *sources, "-o", library], check=True)
    return library


def test_an_extensions_operators_are_checked(extension):
    right, wrong = (f"mxnet,library={extension},Tanh={op}" for op in ("my_tanh", "fast_tanh"))
    assert sweep(f"Tanh --backend {right} --gradients --examples 12")[0] == 0
    status, result = sweep(f"Tanh --backend {wrong} --examples 2")
    assert (status, result["failures"][0]["verdict"]) == (1, "wrong answer")
    feeds = {"x": np.linspace(-2, 2, 9, dtype=np.float32)}
    half = {"x": feeds["x"].astype(np.float16)}
    assert examine(single_node("Tanh", half), half, right, "exact").verdict is Verdict.UNSUPPORTED

    nodes = Node("Neg", ("x",), ("y",)), Node("my_tanh", ("y",), ("z",), domain="custom")
    custom = Graph(nodes, {"x": TensorType.of(feeds["x"])}, ("z",))
    np.testing.assert_allclose(fakelowp.run(custom, feeds, right)["z"], -np.tanh(feeds["x"]), 1e-6)
    assert not real_backend("mxnet").supports(nodes[1], custom)
    with pytest.raises(fakelowp.Error, match="did you mean 'my_tanh'"):
        real_backend(f"mxnet,library={extension},Tanh=my_tan")


def test_a_file_that_is_no_extension_is_refused(tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(fakelowp.Error, match=r"text\.so") as caught:
        real_backend(f"mxnet,library={tmp_path}/text.so")
    assert type(caught.value) is fakelowp.Error
