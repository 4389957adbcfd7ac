"""Custom operators under sweep, check and replay."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import fakelowp
from fakelowp import library
from fakelowp.cli import main
from fakelowp.dumps import read_dump
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.custom import CUSTOM_OPERATORS
from fakelowp.graph.model import single_node
from fakelowp.library.cases import as_custom
from tests.library.building import EXAMPLES, build, forgetting_libraries

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path / "dumps"))


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def sweep(*arguments, examples=30):
    result = invoke("sweep", *arguments, f"--examples={examples}", "--seed=1", "--json")
    return result.exit_code, json.loads(result.stdout)


def test_the_gemms_and_relus_match_their_baselines(built):
    operators = ["MyGemm", "MyStatefulGemm", "MyRelu", "MyStatefulRelu"]
    status, report = sweep(*operators, "--library", built["gemm"], "--library", built["relu"])
    assert (status, report["failures"]) == (0, [])
    assert {row["op"] for row in report["operators"] if row["verdicts"]["pass"] >= 20} == set(operators)


def test_a_wrong_backward_is_found_and_shrunk():
    library.register_operator(
        "LeakyBackward",
        lambda call: np.maximum(call.inputs[0], 0),
        backward=lambda call: call.output_gradients[0],
        baseline="Relu",
    )
    status, report = sweep("LeakyBackward")
    dump = read_dump(Path(report["failures"][0]["dump"]))
    differing = [name for name in dump.actual if not np.array_equal(dump.actual[name], dump.expected[name])]
    assert (status, differing, dump.feeds["x"].size) == (1, ["relu.gradient_of_input_0"], 1)


def test_the_planted_fault_is_found_and_replays_only_with_its_library_named(built):
    with forgetting_libraries():
        status, report = sweep("HalfMul", "--library", built["half_mul"])
    dump = Path(report["failures"][0]["dump"])
    assert (status, report["failures"][0]["op"]) == (1, "HalfMul")
    assert all(array.size == 1 for array in read_dump(dump).feeds.values())

    refused = invoke("replay", dump)
    assert refused.exit_code == 2 and "--library" in refused.output
    assert "HalfMul" not in CUSTOM_OPERATORS
    replayed = invoke("replay", dump, "--library", built["half_mul"])
    assert replayed.exit_code == 1 and "Reproduced" in replayed.output
    explained = invoke("explain", dump, "--library", built["half_mul"], "--json")
    assert any("rounding=toward_zero" in match for match in json.loads(explained.stdout)["matches"])


def test_the_mended_kernel_equals_strict_half_bit_for_bit(tmp_path):
    mended = build(EXAMPLES / "custom_ops/half_mul.c", tmp_path / "mended.so", "-DROUND=rint")
    status, _ = sweep("HalfMul", "--library", mended, "--against=reference:fp16", "--criterion=exact")
    assert status == 0


def test_a_crash_under_isolation_is_a_finding(built):
    status, report = sweep(
        "Crash", "--library", built["awkward"], "--backend=reference,isolate=true", examples=1
    )
    (failure,) = report["failures"]
    assert (status, failure["verdict"]) == (1, "crashed")
    assert "the kernel's last words" in read_dump(Path(failure["dump"])).stderr


def test_an_operator_without_a_baseline_cannot_be_swept(built):
    result = invoke("sweep", "MyNoisyRelu", "--library", built["relu"])
    assert result.exit_code == 2 and "names no baseline" in result.output


@pytest.mark.parametrize("slope", [0.1, 0.11])
def test_check_compares_the_gradients_of_a_node_inside_a_graph(slope):
    def scaled(call, values, by):
        return np.where(call.inputs[0] > 0, values, values.astype(np.float32) * np.float32(by)).astype(
            np.float16
        )

    library.register_operator(
        "MyLeakyRelu",
        lambda call: scaled(call, call.inputs[0], 0.1),
        backward=lambda call: scaled(call, call.output_gradients[0], slope),
        dtypes="float16",
        baseline="LeakyRelu,alpha=0.1",
    )
    feeds = {"x": np.linspace(-4, 3, 500).astype(np.float16)}
    nodes = (Node("Neg", ("x",), ("t",)), Node("MyLeakyRelu", ("t",), ("y",), domain="mine"))
    model = Graph(nodes, {"x": TensorType.of(feeds["x"])}, ("y",)).to_onnx()
    if slope == 0.1:
        assert "y.gradient_of_input_0" in fakelowp.check(model, feeds, "reference:fp16").actual
    else:
        with pytest.raises(fakelowp.Mismatch, match="gradient_of_input_0"):
            fakelowp.check(model, feeds, "reference:fp16")


def test_check_takes_a_node_with_an_output_that_its_baseline_lacks(gemm):
    feeds = {"a": X, "b": X.T}
    node = Node("MyStatefulGemm", ("a", "b"), ("y", "calls"), domain="custom")
    graph = Graph((node,), {name: TensorType.of(array) for name, array in feeds.items()}, ("y", "calls"))
    with pytest.warns(UserWarning, match="'calls' has no baseline"):
        assert len(fakelowp.check(graph, feeds).actual) == 3


def test_a_case_is_declined_if_it_needs_an_attribute_that_the_kernel_lacks():
    operator = library.register_operator("MyFC", print, inputs=2, attributes="beta", baseline="Gemm,transB=1")
    feeds = {"a": X @ X.T, "b": X @ X.T}
    assert as_custom(operator, single_node("Gemm", feeds), feeds) is None
    assert as_custom(operator, single_node("Gemm", feeds, transA=1, transB=1), feeds) is None
    graph, _ = as_custom(operator, single_node("Gemm", feeds, transA=0, transB=1, alpha=2.0, beta=3.0), feeds)
    assert graph.nodes[0].attributes.keys() == {"beta", "seed"}


def test_a_backward_that_cannot_be_checked_is_not_passed_over_in_silence():
    operator = library.register_operator("MyFloor", print, backward=print, baseline="Floor")
    with pytest.warns(UserWarning, match="backward of MyFloor is not checked"):
        as_custom(operator, single_node("Floor", {"x": X}), {"x": X})


def test_a_pass_names_the_nodes_that_had_no_baseline():
    library.register_operator("Mine", lambda call: call.inputs[0])
    nodes = (Node("Mine", ("x",), ("t",), domain="custom"), Node("Neg", ("t",), ("y",)))
    graph = Graph(nodes, {"x": TensorType.of(X)}, ("y",))
    assert "both sides ran the same kernel: Mine" in fakelowp.check(graph, {"x": X}).report()
