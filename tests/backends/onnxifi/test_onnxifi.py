import ctypes
import gc
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.backends.onnxifi import Onnxifi
from fakelowp.backends.registry import legacy_python
from fakelowp.caffe2 import workspace
from fakelowp.caffe2.onnxifi import onnxifi_caffe2_net
from fakelowp.checking import Verdict, examine
from fakelowp.cli import main
from fakelowp.errors import BackendFailure, CompileFailure, Hang
from fakelowp.frontends.caffe2 import flags
from fakelowp.frontends.caffe2.arguments import make_operator
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from tests.library.building import build, build_text
from tests.shared_material import require

TOY = Path(__file__).with_name("toy.c")
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((3, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Builds toy.c with the given macros."""
    folder = tmp_path_factory.mktemp("onnxifi")

    @cache
    def built(*macros):
        options = ["-pthread", *(f"-D{macro}" for macro in macros)]
        return str(build(TOY, folder / f"toy{''.join(macros)}.so", *options))

    return built


def variable(path, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(path), name).value


def net(dtype=np.float32):
    """Its inputs and outputs are in no natural order, since the library binds them by position."""
    nodes = (
        Node("MatMul", ("x", "w"), ("product",)),
        Node("Add", ("product", "z"), ("sum",)),
        Node("Relu", ("sum",), ("y",)),
    )
    feeds = {"z": X[::-1].astype(dtype), "x": X.astype(dtype)}
    inputs = {name: TensorType.of(array) for name, array in feeds.items()}
    return Graph(nodes, inputs, ("y", "x", "product"), {"w": (X.T @ X).astype(dtype)}), feeds


def run_one(backend, op):
    return backend.compile(single_node(op, {"x": X}))({"x": X})["y"]


@pytest.mark.parametrize("macros", [(), ("PLAIN",)])
@pytest.mark.parametrize("payload", ["netdef", "onnx"])
@pytest.mark.parametrize(("dtype", "profile"), [(np.float32, "fp32,fma=false"), (np.float16, "fp16-acc32")])
def test_it_computes_and_releases_all_that_it_made(toy, macros, payload, dtype, profile):
    (graph, feeds), path = net(dtype), toy(*macros)
    gc.collect()
    handles, backend = variable(path, "live_handles"), Onnxifi(path, payload, timeout="20")
    assert all(backend.supports(node, graph) for node in graph.nodes)
    program = backend.compile(graph)
    for scale in (1, -2):
        scaled = {name: array * scale for name, array in feeds.items()}
        results = program(scaled)
        for name, wanted in fakelowp.run(graph, scaled, f"reference:{profile}").items():
            assert_array_equal(results[name], wanted, strict=True)
    del backend, program
    gc.collect()
    assert variable(path, "live_handles") == handles


def test_the_payload_and_the_id_suit_the_library(toy):
    chosen = {
        "Toy, Toy Caffe2": Onnxifi(toy()),
        "Toy, Toy Onnx": Onnxifi(toy(), "onnx"),
    }
    assert [backend.abilities.versions["onnxifi"] for backend in chosen.values()] == list(chosen)
    assert_array_equal(run_one(Onnxifi(toy("ONNX_ONLY")), "Relu"), np.maximum(X, 0))


def test_the_library_says_what_it_supports(toy):
    backend, feeds = Onnxifi(toy()), {"x": X, "w": X, "b": X[:, 0]}
    fed = single_node("Gemm", feeds, transB=1)
    weighted = Graph(fed.nodes, {"x": TensorType.of(X)}, ("y",), {"w": X, "b": X[:, 0]})
    others = [single_node("Tanh", {"x": X}), single_node("Relu", {"x": X.astype(bool)})]
    assert [backend.supports(each.nodes[0], each) for each in (weighted, fed, *others)] == [True] + [
        False
    ] * 3
    assert_array_equal(
        backend.compile(weighted)({"x": X})["y"], fakelowp.run(fed, feeds, "reference:fp32,fma=false")["y"]
    )


def test_int8_blobs_cross_in_both_directions(toy):
    backend, codes = Onnxifi(toy()), TensorType(np.dtype(np.uint8), X.shape)
    blob = {
        "q": codes,
        "q.scale": TensorType(X.dtype, ()),
        "q.zero_point": TensorType(np.dtype(np.int32), ()),
    }
    quantise = make_operator("Int8Quantize", ["x"], ["q"], Y_scale=0.25, Y_zero_point=100)
    assert backend.abilities.supports_operator(quantise, {"x": TensorType.of(X), **blob}, {})
    first = NetDef(op=[quantise], external_input=["x"], external_output=["q"])
    quantised = backend.abilities.compile_net(first, {"x": TensorType.of(X)}, {}, blob, 7, 5000)({"x": X})
    assert_array_equal(quantised["q"], np.rint(X * 4 + 100).astype(np.uint8), strict=True)
    assert (quantised["q.scale"], quantised["q.zero_point"]) == (0.25, 100)
    assert (variable(toy(), "last_sequence_length"), variable(toy(), "last_timeout")) == (7, 5000)

    second = NetDef(
        op=[make_operator("Int8Dequantize", ["q"], ["y"])], external_input=["q"], external_output=["y"]
    )
    program = backend.abilities.compile_net(second.SerializeToString(), blob, {}, {"y": TensorType.of(X)})
    assert_array_equal(program(quantised)["y"], np.rint(X * 4) / 4)
    assert_array_equal(program({**quantised, "q.scale": np.float32(1)})["y"], np.rint(X * 4))


@pytest.mark.parametrize("macros", [(), ("PLAIN",)])
def test_failures_are_told_apart(toy, macros):
    backend = Onnxifi(toy(*macros), timeout="0.2")
    with pytest.raises(CompileFailure, match=r"onnxInitGraph returned invalid model \(0x105\)"):
        run_one(backend, "Exp")
    with pytest.raises(fakelowp.Unsupported, match="unsupported operator"):
        run_one(backend, "Tanh")
    with pytest.raises(Hang, match="after 200 ms"):
        run_one(backend, "Cos")
    with pytest.raises(BackendFailure, match="internal error" + ("" if macros else ".*has no sine")):
        run_one(Onnxifi(toy(*macros)), "Sin")


def test_an_abort_in_the_compiler_is_a_finding_and_the_backend_goes_on(toy, monkeypatch):
    monkeypatch.setenv("OSS_ONNXIFI_LIB", toy())
    feeds = {"x": X}
    crashed = examine(single_node("Log", feeds), feeds, "onnxifi", "exact")
    assert crashed.verdict == Verdict.CRASH and "cannot lower Log" in crashed.stderr
    assert examine(*net(), "onnxifi", "exact").verdict == Verdict.PASS


def test_caffe2s_onnxifi_operator_runs_on_it(toy, monkeypatch):
    monkeypatch.setenv("OSS_ONNXIFI_LIB", toy("GFLAGS"))
    monkeypatch.delenv("FAKELOWP_BACKEND", raising=False)
    monkeypatch.setattr(flags, "GIVEN", {"glow_global_fp16": "1"})
    ops = [
        make_operator("FC", ["x", "w", "b"], ["h"]),
        make_operator("Negative", ["h"], ["h"]),
        make_operator("Int8Quantize", ["h"], ["q"], Y_scale=0.125, Y_zero_point=90),
        make_operator("Int8Dequantize", ["q"], ["y"]),
    ]
    given = NetDef(name="net", op=ops, external_input=["x", "w", "b"], external_output=["h", "y"])
    workspace.ResetWorkspace()
    workspace.FeedBlob("w", X)
    workspace.FeedBlob("b", X[:, 0])
    offloaded = onnxifi_caffe2_net(given, {"x": [4, 4]}, max_batch_size=4, use_onnx=False, block_list=[3])
    assert [op.type for op in offloaded.op] == ["Onnxifi", "Negative", "Onnxifi", "Int8Dequantize"]
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(offloaded)
    half = X.astype(np.float16).astype(np.float64)
    h = -(half @ half.T + half[:, 0]).astype(np.float16).astype(np.float32)
    assert_array_equal(workspace.FetchBlob("h"), h, strict=True)
    assert_array_equal(workspace.FetchBlob("y"), np.rint(h * 8) / 8)


REAL_CAFFE2 = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import numpy as np
from caffe2.python import core, workspace
from caffe2.python.onnx.onnxifi import onnxifi_caffe2_net

net = core.Net("net")
workspace.FeedBlob("w", np.array([[1, -2]], np.float32))
product = net.Mul([net.AddExternalInput(name) for name in "xw"], "y")
net.AddExternalOutput(net.Int8Quantize(product, "q", Y_scale=0.5, Y_zero_point=90))
offloaded = onnxifi_caffe2_net(net.Proto(), {"x": [1, 2]}, use_onnx=False)
workspace.FeedBlob("x", np.array([[3, 4]], np.float32))
workspace.RunNetOnce(offloaded)
q = workspace.FetchInt8Blob("q")
print([op.type for op in offloaded.op], q.data.tolist(), q.scale, q.zero_point)
"""


def test_real_caffe2_runs_on_the_toy_too(tmp_path):
    """So the toy's layouts, payloads and Int8 convention are Caffe2's, and not merely ours."""
    require(legacy_python().is_file(), "needs scripts/legacy-env")
    built = build(TOY, tmp_path / "libonnxifi.so", "-pthread", "-Wl,-soname,libonnxifi.so")
    command = [legacy_python(), "-I", "-c", REAL_CAFFE2, built]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "['Onnxifi'] [[96, 74]] 0.5 90" in result.stdout, result.stderr


def test_a_sweep_runs_on_it(toy, tmp_path):
    arguments = [
        "sweep",
        "Relu",
        "FC",
        f"--backend=onnxifi,library={toy()},isolate=false",
        f"--out={tmp_path}",
    ]
    result = CliRunner().invoke(main, [*arguments, "--examples=20", "--seed=0"])
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("macro", ["GFLAGS", "THROUGH_OPTIONS"])
def test_glow_flags_reach_the_library(toy, macro):
    backend = load_backend(f"onnxifi,library={toy(macro)},glow_global_fp16=1,isolate=false")
    assert_array_equal(run_one(backend, "Relu"), np.maximum(X, 0).astype(np.float16))


def test_what_caffe2_would_trip_over_is_pointed_out(toy):
    with pytest.warns(UserWarning, match="no way to set glow_global_fp16"):
        load_backend(f"onnxifi,library={toy('PLAIN')},glow_global_fp16=1")  # from its worker
    with pytest.warns(UserWarning, match="onnxGetCurrentBatchSize"):
        assert_array_equal(run_one(Onnxifi(toy("NO_BATCH_SIZE")), "Relu"), np.maximum(X, 0))


def test_bad_options_get_a_message(toy, tmp_path, monkeypatch):
    monkeypatch.delenv("OSS_ONNXIFI_LIB", raising=False)
    incomplete = build_text("int onnxGetBackendIDs(void) { return 0; }", tmp_path / "incomplete.so")
    mistakes = {
        "set OSS_ONNXIFI_LIB": {},
        "No such file": {"library": "libmissing.so"},
        "lacks onnxReleaseBackendID": {"library": str(incomplete)},
        "did you mean 'onnx'": {"library": toy(), "payload": "onxx"},
        "did you mean 'payload'": {"library": toy(), "paylod": "onnx"},
        "no flag glow_fp16": {"library": toy("GFLAGS"), "glow_fp16": "1"},
    }
    for message, options in mistakes.items():
        with pytest.raises(fakelowp.Error, match=message):
            Onnxifi(**options)
