import ctypes
import gc
import json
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
from fakelowp.frontends.caffe2.exporting import with_gemms_as_sent
from fakelowp.frontends.caffe2.schema import NetDef
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from fakelowp.profiles.formats import FP16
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


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def variable(path, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(path), name).value


def net():
    """Its inputs and outputs are in no natural order, since the library binds them by position."""
    nodes = (
        Node("MatMul", ("x", "w"), ("product",)),
        Node("Add", ("product", "z"), ("sum",)),
        Node("Relu", ("sum",), ("y",)),
    )
    feeds = {"z": X[::-1], "x": X}
    inputs = {name: TensorType.of(array) for name, array in feeds.items()}
    return Graph(nodes, inputs, ("y", "x", "product"), {"w": (X.T @ X)}), feeds


def run_one(backend, op):
    return backend.compile(single_node(op, {"x": X}))({"x": X})["y"]


@pytest.mark.parametrize("macros", [(), ("PLAIN",)])
@pytest.mark.parametrize("payload", ["netdef", "onnx"])
def test_it_computes_and_releases_all_that_it_made(toy, macros, payload):
    (graph, feeds), path = net(), toy(*macros)
    gc.collect()
    handles, backend = variable(path, "live_handles"), Onnxifi(path, payload, timeout="20")
    assert all(backend.supports(node, graph) for node in graph.nodes)
    program = backend.compile(graph)
    for scale in (1, -2):
        scaled = {name: array * scale for name, array in feeds.items()}
        results = program(scaled)
        for name, wanted in fakelowp.run(graph, scaled, "reference:fp32,fma=false").items():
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
    others += [single_node("Relu", {"x": X.astype(np.float16)}), single_node("Relu", {"x": X[:0]})]
    for asked in (backend, Onnxifi(toy(), "onnx")):
        assert not any(asked.supports(each.nodes[0], each) for each in others)
    assert all(backend.supports(each.nodes[0], each) for each in (weighted, fed))
    assert "'x' is empty" in backend.abilities.why_unsupported(others[-1], 0)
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
        make_operator("Scale", ["h"], ["h"], scale=-1.0),
        make_operator("Int8Quantize", ["h"], ["q"], Y_scale=0.125, Y_zero_point=90),
        make_operator("Int8Dequantize", ["q"], ["y"]),
    ]
    given = NetDef(name="net", op=ops, external_input=["x", "w", "b"], external_output=["h", "y"])
    workspace.ResetWorkspace()
    workspace.FeedBlob("w", X)
    workspace.FeedBlob("b", X[:, 0])
    offloaded = onnxifi_caffe2_net(given, {"x": [4, 4]}, max_batch_size=4, use_onnx=False, block_list=[3])
    assert [op.type for op in offloaded.op] == ["Onnxifi", "Scale", "Onnxifi", "Int8Dequantize"]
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


def sweep(library, options, *arguments):
    common = [f"--backend=onnxifi,library={library}{options}", "--out=night", "--seed=0", "--jobs=1"]
    return CliRunner().invoke(main, ["sweep", *arguments, *common])


@pytest.mark.parametrize(
    ("options", "arguments", "baseline"),
    [
        (",isolate=false", ["Relu", "FC"], "vs exact"),
        (",isolate=false,payload=onnx", ["Relu"], "vs exact"),
        (",glow_global_fp16=1", ["Relu", "FC"], "vs reference:glow,sparse_lengths=glow_wide_scale"),
        (",glow_global_fp16=1", ["FC", "--against=reference:glow", "--criterion=exact"], "glow_wide_scale"),
        (",isolate=false", ["FC", "--against=reference:glow", "--criterion=exact"], "glow,format=fp32"),
    ],
)
def test_a_sweep_passes_and_the_flags_choose_what_it_is_compared_with(toy, options, arguments, baseline):
    result = sweep(toy(), options, *arguments, "--examples=20")
    assert result.exit_code == 0, result.output
    assert baseline in " ".join(result.output.split())


def test_a_sweep_goes_on_through_aborts_and_groups_them(toy):
    result = sweep(toy(), ",glow_global_fp16=1", "Neg", "Relu", "--examples=3", "--json")
    assert result.exit_code == 1, result.output
    report = json.loads(result.stdout)
    assert [(each["verdict"], each["examples"]) for each in report["failures"]] == [("crashed", 3)]


@pytest.mark.parametrize(
    ("bias", "attributes", "sent"),
    [
        (None, {"transB": 1}, ["Transpose", "MatMul"]),
        (X[:, 0], {"transB": 1, "alpha": 0.3, "beta": 1.7}, ["Transpose", "MatMul", "Mul", "Mul", "Add"]),
        (X[:, 1], {"transB": 1, "beta": 0.0}, ["Transpose", "MatMul"]),
        (X[0], {"transA": 1}, ["Gemm"]),
    ],
)
def test_a_gemm_is_compared_as_the_operators_that_were_sent(toy, bias, attributes, sent):
    feeds = {"a": X, "b": X + 1} | ({} if bias is None else {"c": bias})
    backend = f"onnxifi,library={toy()},glow_global_fp16=1"
    result = fakelowp.check(single_node("Gemm", feeds, **attributes), feeds, backend, criterion="exact")
    assert [node.op for node in result.graph.nodes] == sent


@pytest.mark.parametrize("bias", [(1, 1), (len(X), 1), (1, len(X))])
def test_no_gemm_is_sent_in_a_form_that_aborts_glow(toy, bias):
    feeds = {"a": X, "b": X + 1, "c": np.ones(bias, np.float32)}
    gemm = single_node("Gemm", feeds, transB=1, beta=2.0)
    with pytest.raises(fakelowp.Unsupported, match="Tile"):  # which the toy lacks
        fakelowp.check(gemm, feeds, f"onnxifi,library={toy()}")
    sent = with_gemms_as_sent(gemm)
    np.testing.assert_array_equal(*(fakelowp.run(each, feeds, "exact")["y"] for each in (sent, gemm)))


def test_the_claim_follows_the_flags_and_still_catches_a_fault(toy):
    feeds, backend = {"a": X, "b": -X, "c": X + 1}, f"onnxifi,library={toy()},glow_global_fp16=1"
    assert examine(single_node("Relu", {"a": X}), {"a": X}, backend, "exact").criterion.profile.format == FP16
    assert examine(single_node("Max", feeds), feeds, backend, "exact").verdict == Verdict.WRONG_ANSWER


@pytest.fixture
def offload(toy, monkeypatch):
    """Runs onnxifi_caffe2_net on the toy, in this process, and checks that it took everything."""
    monkeypatch.setenv("FAKELOWP_BACKEND", f"onnxifi,library={toy()},isolate=false")
    monkeypatch.setattr(flags, "GIVEN", {})
    workspace.ResetWorkspace()

    def offloaded(op, hints, **options):
        given = NetDef(name="net", op=[op], external_output=op.output)
        result = onnxifi_caffe2_net(given, hints, use_onnx=False, **options)
        assert [each.type for each in result.op] == ["Onnxifi"]
        workspace.CreateNet(result, input_blobs=op.input)

        def run(**feeds):
            workspace.blobs.update(feeds)
            workspace.RunNet(result)
            return workspace.FetchBlob("y")

        return run

    return offloaded


def test_a_layer_norm_goes_without_its_statistics(offload):
    y = offload(make_operator("LayerNorm", ["x"], ["y", "mean", "std"]), {"x": X.shape})(x=X)
    np.testing.assert_allclose(y.T, (X.T - X.mean(1)) / np.sqrt(X.var(1) + 1e-3), atol=1e-5)
    assert not workspace.HasBlob("mean")


def test_packed_weights_travel_as_float16(offload):
    workspace.blobs.update(given=X, b=X[:, 0])
    workspace.RunOperatorOnce(make_operator("FbGemmPack", ["given"], ["w"]))
    y = offload(make_operator("FbFCPacked", ["x", "w", "b"], ["y"]), {"x": X.shape})(x=X)
    np.testing.assert_allclose(y, X @ X.astype(np.float16).T + X[:, 0], atol=1e-5)


def test_an_embedding_is_compiled_once_and_no_indices_give_zeros(offload, toy):
    workspace.FeedBlob("table", X)
    op, before = (
        make_operator("SparseLengthsSum", ["table", "i", "n"], ["y"]),
        variable(toy(), "compilations"),
    )
    run = offload(op, {}, max_batch_size=4, max_seq_size=3)
    assert_array_equal(run(i=np.int64([2, 0, 1]), n=np.int32([1, 2])), [X[2], X[0] + X[1]])
    assert_array_equal(run(i=np.int64([]), n=np.int32([0, 0, 0])), np.zeros_like(X), strict=True)
    assert variable(toy(), "compilations") == before + 1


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
