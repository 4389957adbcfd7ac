"""TVM, IREE, ONNX Runtime, torch, Caffe2 and MXNet, each run for real."""

import ml_dtypes
import numpy as np
import pytest

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.errors import CompileFailure, Crash, Unsupported
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from fakelowp.records import OPERATORS, Trait, names_with
from fakelowp.strategies import case_at
from fakelowp.strategies.sketch import cases
from tests.backends.real import real_backend

MODERN = ["tvm", "iree", "onnxruntime", "torch"]


def run(backend, op, *arrays, outputs=("y",), **attributes):
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    results = real_backend(backend).compile(single_node(op, feeds, outputs, **attributes))(feeds)
    return results["y"] if len(outputs) == 1 else results


def supports(backend, op, *arrays, **attributes):
    graph = single_node(op, {f"x{i}": array for i, array in enumerate(arrays)}, **attributes)
    return real_backend(backend).supports(graph.nodes[0], graph)


def assert_computes_the_same(backend, case):
    """For translations, on small integers. Whether the arithmetic is good enough is for `bound` to say."""
    expected = load_backend("exact").compile(case.graph)(case.feeds)
    actual = backend.compile(case.graph)(case.feeds)
    for name, wanted in expected.items():
        assert actual[name].dtype == case.graph.types[name].dtype
        with np.errstate(over="ignore"):
            wanted = wanted.astype(actual[name].dtype)
        slack = 1e-3 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        where = f"{name} of {[(node.op, node.attributes) for node in case.graph.nodes]}"
        np.testing.assert_allclose(actual[name], wanted, 1e-3, slack, err_msg=where, strict=True)


@pytest.mark.parametrize(("name", "least"), [("torch", 75), ("mxnet", 55), ("onnxruntime", 75)])
def test_what_is_supported_runs_and_means_the_same(name, least):
    backend, covered = real_backend(name), set()
    # Their values are ill-conditioned on integers, whoever computes them.
    left_out = (*names_with(Trait.OWN | Trait.QUANTISES | Trait.DEQUANTISES), "ReduceProd")
    operators = [op for op in OPERATORS.all if op in cases.all and op not in left_out]
    for case in (case_at(op, 1, i, dtype="fp32", regime="integers") for op in operators for i in range(8)):
        if all(backend.supports(node, case.graph) for node in case.graph.nodes):
            assert_computes_the_same(backend, case)
            covered.add(case.operator)
        else:
            with pytest.raises(Unsupported):
                backend.compile(case.graph)(case.feeds)
    assert len(covered) >= least


@pytest.mark.parametrize("name", [*MODERN, "caffe2", "mxnet"])
def test_a_net_runs(name):
    backend = real_backend(name)
    assert backend.name == name
    assert backend.abilities.versions
    cases = (case_at("MLP", 1, i, dtype="fp32", regime="integers") for i in range(100))
    case = next(case for case in cases if {node.op for node in case.graph.nodes} == {"Gemm", "Relu"})
    assert_computes_the_same(backend, case)


@pytest.mark.parametrize(("name", "mean"), [("tvm", 0.5), ("iree", 0.5), ("onnxruntime", 1), ("torch", 1)])
def test_some_runtimes_pool_in_half_precision(name, mean):
    assert run(name, "GlobalAveragePool", np.ones((1, 1, 64, 64), np.float16)).item() == mean


@pytest.mark.parametrize(
    ("name", "total"), [("tvm", 2048), ("iree", 3000), ("onnxruntime", 3000), ("torch", 3000)]
)
def test_only_tvm_accumulates_products_in_half_precision(name, total):
    assert run(name, "MatMul", np.ones((1, 3000), np.float16), np.ones((3000, 1), np.float16)).item() == total


@pytest.mark.parametrize("name", ["tvm", "iree"])
def test_computed_axes_and_half_batch_norm_compile(name):
    nodes = (
        Node("BatchNormalization", ("x", "one", "one", "one", "one"), ("normal",), {"epsilon": 3.0}),
        Node("Shape", ("one",), ("axes",)),
        Node("ReduceSum", ("normal", "axes"), ("y",)),
    )
    x = np.full((1, 2, 4), 5, np.float16)
    graph = Graph(nodes, {"x": TensorType.of(x)}, ("y",), {"one": np.ones(2, np.float16)})
    y = real_backend(name).compile(graph)({"x": x})["y"]
    assert (y.dtype, y.tolist()) == (np.float16, [[[12], [12]]])


def test_tvm_is_true_half():
    assert run("tvm", "Softmax", np.zeros(4096, np.float16)).sum(dtype=float) == 2
    assert run("tvm", "Tanh", np.float16([1e-4])).item() == 0


@pytest.mark.parametrize("name", MODERN)
def test_format_converts_the_graph(name):
    result = run(f"{name},format=half", "Add", np.float32([1, 6e4, 1 + 2**-11]), np.float32([2**-11, 6e4, 0]))
    assert result.dtype == np.float32
    assert result.tolist() == [1, np.inf, 1]


@pytest.mark.parametrize("name", MODERN)
def test_bfloat16_crosses_in_both_directions(name):
    x = np.array([[1.5, -3e38]], ml_dtypes.bfloat16)
    result = run(name, "Transpose", x)
    assert (result.dtype, result.tolist()) == (x.dtype, x.T.tolist())


@pytest.mark.parametrize("name", [*MODERN, "mxnet"])
def test_scalars_and_wider_feeds(name):
    graph = Graph((Node("Neg", ("x",), ("y",)),), {"x": TensorType(np.dtype(np.float32), ())}, ("y",))
    result = real_backend(name).compile(graph)({"x": np.array(0.1)})["y"]
    assert (result.shape, result.dtype, result) == ((), np.float32, np.float32(-0.1))


@pytest.mark.parametrize(
    ("name", "op", "shapes", "attributes"),
    [
        ("tvm", "MatMul", [(2, 0), (0, 2)], {}),
        ("tvm", "Swish", [(2,)], {}),
        ("iree", "Softsign", [(2,)], {}),
        ("onnxruntime", "Logit", [(2,)], {}),
        ("torch", "AveragePool", [(1, 1, 2, 2, 2)], {"kernel_shape": (2, 2, 2)}),
        ("caffe2", "Add", [(2,), (2,)], {}),
        ("mxnet", "Conv", [(1, 1, 2, 2), (1, 1, 1, 1)], {}),
    ],
)
def test_what_a_runtime_lacks_in_half_precision_is_unsupported(name, op, shapes, attributes):
    arrays = [np.ones(shape, np.float16) for shape in shapes]
    assert not supports(name, op, *arrays, **attributes)
    with pytest.raises(Unsupported):
        run(name, op, *arrays, **attributes)


def test_a_compiler_that_accepts_a_node_and_fails_is_not_excused():
    x = np.ones(2, np.float16)
    assert supports("tvm", "Elu", x)
    with pytest.raises(CompileFailure, match="same datatype") as caught:
        run("tvm", "Elu", x)
    assert caught.value.stderr


def test_a_real_crash_is_survived():
    parameters = np.ones(2, np.float32), np.ones(2, np.float32)
    with pytest.raises(Crash, match="SIGFPE"):
        run("caffe2", "InstanceNormalization", np.ones((0, 2, 3), np.float32), *parameters)
    assert run("caffe2", "Neg", np.float32([1])).item() == -1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onnxruntime,provider=CUDA", "lacks CUDAExecutionProvider; it has .*CPUExecutionProvider"),
        ("onnxruntime,provider=cpuu", "did you mean 'CPU'"),
        ("onnxruntime,providr=CPU", "did you mean 'provider'"),
        ("onnxruntime,format=tf32", "not a type that a graph can declare"),
        ("onnxruntime:fp16", "takes no profile.*format=fp16"),
        ("torch,device=cuda:99,isolate=false", "cannot use device=cuda:99"),
        ("caffe2,isolate=false", "second interpreter"),
        ("mxnet,library=missing.so", "no MXNet extension library"),
        ("mxnet,libary=x.so", "did you mean 'library'"),
    ],
)
def test_bad_options_are_refused(text, message):
    with pytest.raises(fakelowp.Error, match=message):
        real_backend(text)


def test_a_provider_is_named_in_any_spelling():
    backend = real_backend("onnxruntime,provider=cpuexecutionprovider")
    assert backend.abilities.versions["provider"] == "CPUExecutionProvider"


def test_onnxruntime_runs_its_own_operators():
    feeds = {"x": np.float32([-20, 20])}
    known, misspelt = (
        Graph((Node(op, ("x",), ("y",), domain="com.microsoft"),), {"x": TensorType.of(feeds["x"])}, ("y",))
        for op in ("Gelu", "Gellu")
    )
    backend = real_backend("onnxruntime")
    assert fakelowp.run(known, feeds, backend)["y"].tolist() == [0, 20]
    assert not backend.supports(misspelt.nodes[0], misspelt)
