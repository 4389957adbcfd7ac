"""Precision is settled once, in a plan; bodies and subgraphs are plans within it."""

import numpy as np
import pytest

import fakelowp
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from fakelowp.graph.plan import resolve
from fakelowp.profiles import load_profile
from tests.backends.real import real_backend
from tests.checking.cases import Device, cli, saved

f16, f32 = np.float16, np.float32
ONES = {"x": np.ones(3000, f32)}
SUM, CAST = Node("ReduceSum", ("x",), ("y",)), Node("Cast", ("x",), ("half",), {"to": 10})
PLAIN = Graph((SUM,), {"x": TensorType.of(ONES["x"])}, ("y",))
MIXED = Graph((SUM, CAST), PLAIN.inputs, ("y", "half"))


@pytest.mark.parametrize("engine", ["reference", "emulator"])
@pytest.mark.parametrize(
    ("knob", "plain", "mixed", "rule"),
    [("auto", 2048, 3000, "declared"), ("all", 2048, 2048, "all"), ("declared", 3000, 3000, "declared")],
)
def test_the_cast_knob(engine, knob, plain, mixed, rule):
    first, second = (fakelowp.run(graph, ONES, f"{engine}:fp16,cast={knob}") for graph in (PLAIN, MIXED))
    assert (first["y"], first.cast, second["y"], second.cast) == (plain, None, mixed, rule)


def test_every_result_says_which_rule_it_took(tmp_path):
    result = fakelowp.check(MIXED, ONES, "emulator:fp16")
    assert ("cast=declared" in result.report(), result.to_json()["cast"]) == (True, "declared")
    assert "cast=" not in fakelowp.check(PLAIN, ONES, "emulator:fp16").report()
    assert "cast=declared" in cli("run", *saved(tmp_path, MIXED, ONES), "--output", tmp_path / "y.npz").stdout
    scanned = fakelowp.scan(MIXED, ONES, "fp16,cast=all")
    assert ("(cast=all)" in str(scanned), scanned.harmful[0].event) == (True, "stall")


def test_a_plan_can_be_read():
    assert str(resolve(PLAIN, load_profile("fp16-acc32"))) == "y = fp16(ReduceSum(fp16(x))), summed in fp32"


@pytest.mark.parametrize("op", ["Celu", "ThresholdedRelu"])
def test_a_body_brings_a_bound_and_a_gradient(op):
    feeds = {"x": np.linspace(-3, 3, 64).astype(f16)}
    graph, upstream = single_node(op, feeds, alpha=0.5), {"y": np.ones(64, f16)}
    assert fakelowp.check(graph, feeds, real_backend("onnxruntime,format=fp32")).ok
    with pytest.raises(fakelowp.Mismatch):
        fakelowp.check(
            graph, feeds, Device(tamper=lambda outputs, _: {"y": outputs["y"] * f16(1.02)}), "exact"
        )
    x = feeds["x"].astype(float)
    slope = np.minimum(np.exp(2 * x), 1) if op == "Celu" else x > 0.5
    result = fakelowp.check(graph, feeds, "emulator:fp16-acc32", "exact", output_gradients=upstream)
    np.testing.assert_allclose(result.expected["x.grad"], slope, 1e-6)


def test_a_bodys_steps_have_names_and_follow_the_steps_knob():
    feeds = {"x": f32([-2e-4, -1e-4])}
    graph = single_node("Celu", feeds)
    assert fakelowp.run(graph, feeds, "emulator:fp16,steps=wide")["y"].all()
    assert not fakelowp.run(graph, feeds, "emulator:fp16,steps=narrow")["y"].any()
    names = []
    fakelowp.backends.load_backend("emulator:fp16").compile(graph)(
        feeds, lambda node, name, _: names.append(name)
    )
    assert "y/exp" in names


def test_a_node_can_hold_subgraphs():
    def branch(op):
        return Graph((Node(op, ("x",), (op,)),), {"x": TensorType()}, (op,))

    node = Node(
        "If", ("c", "x"), ("y",), {"then_branch": branch("ReduceSum"), "else_branch": branch("ReduceMax")}
    )
    graph = Graph((node,), {"c": TensorType(np.dtype(bool), ()), **PLAIN.inputs}, ("y",))
    compiled = fakelowp.compile(graph, "emulator:fp16")
    assert [compiled({"c": c, **ONES})["y"] for c in (True, True, True, False)] == [2048, 2048, 2048, 1]
    assert fakelowp.check(graph, {"c": True, **ONES}, "emulator:h100", "exact").ok
