import gc
import random
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import fakelowp
from fakelowp import library
from fakelowp.backends import load_backend
from fakelowp.cli import main
from fakelowp.errors import BackendFailure
from fakelowp.graph import Graph, Node, TensorType
from tests.shared_material import ROOT

SAMPLE = ROOT / "tests/samples/partitioned-1.onnx"
RANDOM = np.random.default_rng(0)
FEEDS = {name: RANDOM.standard_normal((3, 2)).astype(np.float32) for name in "ab"}
FP32 = "reference:fp32"


def model(body="total = Add(a, b)  power = Exp(total)  y = Log(power)"):
    header = '<ir_version: 10, opset_import: ["" : 21]> net (float[m, n] a, float[m, n] b) => (float[m, n] y)'
    return onnx.parser.parse_model(f"{header} {{ {body} }}")


class LogExp(torch.nn.Module):
    def forward(self, a, b):
        return torch.log(torch.exp(a + b))


def layout(partitioned):
    return [node.op for node in partitioned.nodes], [
        [n.op for n in each.nodes] for each in partitioned.subgraphs
    ]


def assert_gives_the_baseline(partitioned, original=None):
    (y,) = fakelowp.run(partitioned, FEEDS, FP32).values()
    assert_array_equal(y, fakelowp.run(original or model(), FEEDS, FP32)["y"], strict=True)


TAKEN, LEFT = (["Add", "exp_log"], [["Exp", "Log"]]), (["Add", "Exp", "Log"], [])


@pytest.mark.parametrize(
    ("given", "backend", "feeds", "wanted"),
    [
        (model(), "exp_log", FEEDS, TAKEN),
        (model(), "exp_log", None, LEFT),
        (model(), "exp_log,reject=true", FEEDS, LEFT),
        (model(), "exp_log,reject=false", FEEDS, TAKEN),
        (LogExp().eval(), "exp_log", FEEDS, TAKEN),
    ],
)
def test_each_partition_gives_the_baseline_and_survives_saving(
    exp_log, given, backend, feeds, wanted, tmp_path
):
    partitioned = library.partition(given, backend, feeds)
    partitioned.save(tmp_path / "saved.onnx")
    loaded = library.load_partitioned(tmp_path / "saved.onnx")
    assert layout(partitioned) == layout(loaded) == wanted
    for each in (partitioned, loaded, tmp_path / "saved.onnx"):
        assert_gives_the_baseline(each)


def test_parts_that_would_form_a_cycle_stay_apart(exp_log):
    diamond = model("e = Exp(a)  s = Abs(e)  l = Log(s)  t = Add(l, e)  y = Add(t, b)")
    partitioned = library.partition(diamond, "exp_log", FEEDS)
    assert layout(partitioned) == (["exp_log", "Abs", "exp_log", "Add", "Add"], [["Exp"], ["Log"]])
    assert_gives_the_baseline(partitioned, diamond)


@pytest.mark.parametrize("isolate", ["false", "true"])
def test_as_a_backend_it_says_who_ran_what_and_cannot_pass_idle(exp_log, isolate):
    options = f"fallback={FP32},isolate={isolate}"
    placement = fakelowp.check(model(), FEEDS, f"exp_log,{options}").placement
    assert list(placement.values()) == [FP32, "exp_log", "exp_log"]
    with pytest.raises(fakelowp.Error, match="ran no node"):
        fakelowp.check(model(), FEEDS, f"exp_log,reject=true,{options}")


def test_a_c_backend_sees_constants_and_options_and_keeps_state(awkward):
    nodes = (
        Node("Mul", ("a", "two"), ("t",)),
        Node("Mul", ("t", "two"), ("u",)),
        Node("Mul", ("u", "a"), ("y",)),
    )
    graph = Graph(nodes, {"a": TensorType.of(FEEDS["a"])}, ("y",), {"two": np.array(2, np.float32)})
    gc.collect()
    alive, ones = awkward.Counters()[1], {"a": np.ones((3, 2), np.float32)}
    program = load_backend(f"scales,fallback={FP32}").compile(graph)
    assert program.placement == {"t": "scales", "u": "scales", "y": FP32}
    assert [program(ones)["y"][0, 0] for _ in range(3)] == [4, 5, 6]
    assert awkward.Counters()[1] == alive + 1
    del program
    gc.collect()
    assert awkward.Counters()[1] == alive
    with pytest.raises(BackendFailure, match="failed: overheated"):
        fakelowp.run(library.partition(graph, "scales,fail=overheated"), ones, FP32)


def test_check_compares_a_partitioned_graph_with_its_original(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path))

    def compile(graph, options):
        (x,), (y,) = graph.inputs, graph.outputs
        return lambda feeds: {
            y: np.exp(feeds[x].astype(np.float64)).astype(np.float32) + np.float32(options["bias"])
        }

    library.register_backend(
        "biased", lambda node, graph, options: node.op == "Exp", compile, options=["bias"]
    )
    assert fakelowp.check(library.partition(model(), "biased,bias=0", FEEDS), FEEDS, FP32).ok
    with pytest.raises(fakelowp.Mismatch):
        fakelowp.check(library.partition(model(), "biased,bias=0.01", FEEDS), FEEDS, FP32)


def test_mistakes_get_a_message(exp_log):
    with pytest.raises(fakelowp.Error, match="did you mean 'reject'"):
        library.partition(model(), "exp_log,rejcet=true")
    with pytest.raises(fakelowp.Error, match="not a library's subgraph backend"):
        library.partition(model(), FP32)
    with pytest.raises(fakelowp.Error, match="already a backend named 'tvm'"):
        library.register_backend("tvm", print, print)


def test_a_stored_partition_runs_only_with_its_library_named(built, tmp_path):
    assert layout(library.load_partitioned(SAMPLE)) == TAKEN
    np.savez(tmp_path / "in.npz", **FEEDS)
    arguments = [
        "run",
        str(SAMPLE),
        f"--inputs={tmp_path}/in.npz",
        f"--output={tmp_path}/out.npz",
        f"--backend={FP32}",
    ]
    refused = CliRunner().invoke(main, arguments)
    assert refused.exit_code == 2 and "--library" in refused.output
    assert CliRunner().invoke(main, [*arguments, f"--library={built['exp_log']}"]).exit_code == 0
    assert_array_equal(np.load(tmp_path / "out.npz")["y"], fakelowp.run(model(), FEEDS, FP32)["y"])


def test_a_newer_version_is_refused(tmp_path):
    stored = library.load_partitioned(SAMPLE)
    newer = replace(stored.nodes[1], attributes={**stored.nodes[1].attributes, "version": 2})
    replace(stored, nodes=(stored.nodes[0], newer)).save(tmp_path / "newer.onnx")
    with pytest.raises(fakelowp.Error, match="format version 2, from a newer fakelowp"):
        library.load_partitioned(tmp_path / "newer.onnx")


def test_a_damaged_file_runs_or_is_refused(exp_log, tmp_path):
    draw, path, refused = random.Random(0), tmp_path / "damaged.onnx", 0
    for _ in range(300):
        data = bytearray(SAMPLE.read_bytes())
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        path.write_bytes(data[: draw.choice([None] * 9 + [draw.randrange(len(data))])])
        try:
            fakelowp.run(library.load_partitioned(path), FEEDS, FP32)
        except fakelowp.Error:
            refused += 1
    assert 100 < refused < 300


def test_a_fallback_inside_a_worker_is_not_hidden_by_one_outside(exp_log):
    options = f"fallback={FP32},isolate=true"
    placement = fakelowp.check(model(), FEEDS, f"exp_log,{options}", fallback="exact").placement
    assert list(placement.values()) == [FP32, "exp_log", "exp_log"]
    with pytest.raises(fakelowp.Error, match="ran no node"):
        fakelowp.check(model(), FEEDS, f"exp_log,reject=true,{options}", fallback="exact")
