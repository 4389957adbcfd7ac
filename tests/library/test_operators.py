import gc
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import fakelowp
from fakelowp import library
from fakelowp.backends import load_backend
from fakelowp.caffe2 import core, workspace
from fakelowp.errors import BackendFailure
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.library import devices
from tests.library.building import EXAMPLES
from tests.shared_material import require

X = np.array([-2, -1, 1, 2], np.float32)


def compiled(*nodes, outputs=("y",)):
    return load_backend("reference:fp32").compile(Graph(nodes, {"x": TensorType.of(X)}, outputs))


def custom(op, inputs, outputs, **attributes):
    return Node(op, tuple(inputs), tuple(outputs), attributes, domain="custom")


def test_gemm_takes_arrays_in_any_layout(gemm):
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(12, dtype=np.float32).reshape(3, 4)
    for given in (np.asfortranarray(a), a.astype(">f4"), np.repeat(a, 2, axis=1)[:, ::2]):
        assert_array_equal(gemm.MyGemm(given, b), a @ b, strict=True)
    assert_array_equal(gemm.MyGemm(torch.tensor(a), b), a @ b, strict=True)


def test_each_stateful_gemm_counts_its_own_calls(gemm):
    a = np.eye(2, dtype=np.float32)
    first, second = gemm.MyStatefulGemm.create(), gemm.MyStatefulGemm.create(start=10)
    assert [int(each(a, a)[1]) for each in (first, first, second, first)] == [1, 2, 11, 3]
    dy = np.array([[1, 2], [3, 4]], np.float32)
    assert_array_equal(first.backward(dy), [dy, dy])


def test_a_node_keeps_its_state_between_runs(relu):
    program = compiled(custom("MyStatefulRelu", "x", ["y", "peak"]), outputs=("peak",))
    assert [float(program({"x": X * scale})["peak"]) for scale in (1, 3, 2)] == [2, 6, 6]


def test_a_caffe2_net_holds_custom_operators_and_their_state(relu):
    net = core.Net("custom")
    net.Negative(["x"], ["negated"])
    net.MyStatefulRelu(["negated"], ["y", "peak"])
    workspace.ResetWorkspace()
    workspace.FeedBlob("x", X * 3)
    assert_array_equal(fakelowp.run(net.Proto(), {"x": X}, "reference")["y"], [2, 1, 0, 0])
    workspace.CreateNet(net)
    workspace.RunNet(net)
    workspace.FeedBlob("x", X)
    workspace.RunNet(net)
    assert (workspace.FetchBlob("y").tolist(), workspace.FetchBlob("peak")) == ([2, 1, 0, 0], 6)


def test_noise_follows_the_seed(relu):
    x = np.full(4000, 10, np.float32)
    noisy = relu.MyNoisyRelu(x, seed=1, sigma=2)
    assert_array_equal(noisy, relu.MyNoisyRelu(x, seed=1, sigma=2))
    assert (noisy != relu.MyNoisyRelu(x, seed=2, sigma=2)).mean() > 0.99
    assert (noisy.mean(), noisy.std()) == pytest.approx((10, 2), abs=0.15)
    instance = relu.MyNoisyRelu.create(seed=1)
    assert (instance(x) != instance(x)).any()


def test_noisy_nodes_differ_from_each_other_and_repeat_under_a_seed(relu):
    def run(seed):
        nodes = [custom("MyNoisyRelu", "x", name, seed=seed) for name in "yz"]
        return np.stack(list(compiled(*nodes, outputs=("y", "z"))({"x": X + 10}).values()))

    assert_array_equal(run(5), run(5))
    assert (run(5) != run(6)).all()
    assert (run(5)[0] != run(5)[1]).all()


def test_operators_without_inputs_or_outputs(awkward):
    ticks = awkward.Counters()[0]
    assert awkward.Tick() is None
    program = compiled(custom("Tick", [], []), custom("Counters", [], "y"))
    assert [program({"x": X})["y"][0] - ticks for _ in range(2)] == [2, 3]


def test_state_is_destroyed_with_its_instance(awkward):
    gc.collect()
    before, instance = awkward.Counters()[1], awkward.Tick.create()
    assert awkward.Counters()[1] == before + 1
    del instance
    assert awkward.Counters()[1] == before


def test_list_and_text_attributes_and_omitted_inputs(awkward):
    assert_array_equal(awkward.Weigh(X, None, X, weights=(1, 100, 0.5), mode="minus"), -1.5 * X)


def test_inference_reaches_the_graph(gemm):
    inputs = {"a": TensorType(X.dtype, (2, 3)), "b": TensorType(X.dtype, (3, 5))}
    nodes = (custom("MyStatefulGemm", "ab", "cn"), Node("Relu", ("c",), ("y",)))
    types = Graph(nodes, inputs, ("y",)).types
    assert (types["y"], types["n"]) == (TensorType(X.dtype, (2, 5)), TensorType(np.dtype(np.int64), ()))


def test_a_kernel_cannot_alter_its_inputs_and_what_it_skips_is_nan(awkward):
    x = X.copy()
    assert np.isnan(awkward.Scribble(x)).all()
    assert_array_equal(x, X)


def test_mistakes_get_a_message(gemm, relu, awkward):
    mistakes = {
        "MyGemm takes 2 input": lambda: gemm.MyGemm(X),
        "3 columns cannot meet 2 rows": lambda: gemm.MyGemm(*np.ones((2, 2, 3), np.float32)),
        "takes float32, not float64": lambda: relu.MyRelu(np.ones(2)),
        "did you mean 'sigma'": lambda: relu.MyNoisyRelu(X, sigmma=1),
        "MyNoisyRelu failed: sigma is -1": lambda: relu.MyNoisyRelu(X, sigma=-1),
        "whole number": lambda: relu.MyNoisyRelu(X, seed=1.5),
        "past the end of outputs": lambda: awkward.Overrun(X),
        "no cuda implementation": lambda: relu.MyRelu(X, device="cuda"),
        "has no backward": lambda: awkward.Overrun.create().backward(X),
        "before its backward": lambda: relu.MyRelu.create().backward(X),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(fakelowp.Error, match=message):
            mistake()
    instance = relu.MyRelu.create()
    instance(X)
    with pytest.raises(fakelowp.Error, match=r"must be float32\[4\], not float32\[3\]"):
        instance.backward(X[:3])
    with pytest.raises(AttributeError, match="did you mean 'MyGemm'"):
        _ = gemm.MyGem


def test_a_python_operator_has_state_randomness_and_a_backward():
    def forward(call):
        call.state.append(call.attributes["keep"])
        return call.inputs[0] * (call.random.random(100) < call.attributes["keep"]), np.int64(len(call.state))

    dropout = library.register_operator(
        "MyDropout",
        forward,
        backward=lambda call: call.output_gradients[0] * (call.random.random(100) < call.attributes["keep"]),
        create=lambda call: [],
        infer=lambda call: [(call.inputs[0].dtype, call.inputs[0].shape), ("int64", ())],
        outputs=2,
        attributes=["keep"],
    ).create(keep=0.5, seed=3)
    ones = np.ones(100, np.float32)
    dropout(ones)
    y, calls = dropout(ones)
    assert calls == 2 and 30 < y.sum() < 70
    assert_array_equal(dropout.backward(ones), y)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda call: 1 / 0, "Faulty failed: ZeroDivisionError"),
        (lambda call: None, "gave 0 output"),
        (lambda call: np.zeros(4), r"float64\[4\], not float32\[4\]"),
    ],
)
def test_a_faulty_python_operator_fails(forward, message):
    with pytest.raises(BackendFailure, match=message):
        library.register_operator("Faulty", forward)(X)


def test_a_cuda_kernel_gets_torch_tensors_and_the_current_stream(awkward, monkeypatch):
    """With torch's CPU memory in the GPU's place."""
    monkeypatch.setattr(devices, "has_cuda", lambda: True)
    monkeypatch.setattr(devices.Cuda, "where", "cpu")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: type("Stream", (), {"cuda_stream": 77}))
    assert_array_equal(awkward.Where2(X), [1, 0])
    assert_array_equal(awkward.Where2(X.astype(ml_dtypes.bfloat16), device="cuda"), [2, 77])
    assert torch.equal(awkward.Where2(torch.tensor(X), device="cuda"), torch.tensor([2, 77]))
    assert_array_equal(compiled(custom("Where2", "x", "y", device="cuda"))({"x": X})["y"], [2, 77])
    negate = library.register_operator("Negate", cuda={"forward": lambda call: call.inputs[0].neg()})
    assert_array_equal(negate(X), -X)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_example_compiles_and_runs_where_it_can(tmp_path):
    source, built = EXAMPLES / "custom_ops/relu_cuda.cu", tmp_path / "relu_cuda.so"
    subprocess.run(
        ["nvcc", "-shared", "-Xcompiler=-fPIC", f"-I{library.INCLUDE}", source, "-o", built], check=True
    )
    operator = library.load(built).MyDeviceRelu
    for device in ("cpu", "cuda") if devices.has_cuda() else ("cpu",):
        instance = operator.create(device=device)
        assert_array_equal(instance(X), [0, 0, 1, 2])
        assert_array_equal(instance.backward(X * 3), [0, 0, 3, 6])
    if not devices.has_cuda():
        with pytest.raises(fakelowp.Unsupported, match="needs a GPU"):
            operator(X, device="cuda")


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("custom_ops", "count: [101, 102, 103]"),
        ("subgraph_backend", "saved and loaded   takes [['Exp', 'Log']]"),
    ],
)
def test_the_examples_run(folder, shown, tmp_path):
    require(shutil.which("cc"), "needs a C compiler")
    command = [sys.executable, EXAMPLES / folder / "run.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert shown in result.stdout
