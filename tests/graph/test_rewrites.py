"""The goldens pin the bits of each rewrite. These check when one applies, and that it keeps the meaning."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.precision import is_mixed
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import load_profile

GLOW, NNPI = load_profile("glow"), load_profile("nnpi")
IMAGE, ROWS = {"x": (2, 3, 3, 3)}, {"x": (4, 6)}
CONV = {"w": (3, 3, 1, 1), "b": (3,)}
STATISTICS = dict.fromkeys(("scale", "bias", "mean", "var"), (3,))
NORM = "BatchNormalization t scale bias mean var -> y"


def node(text, pinned="", **attributes):
    (op, *inputs), outputs = (side.split() for side in text.split("->"))
    return Node(op, tuple(inputs), tuple(outputs), attributes, pinned=pinned)


def build(nodes, inputs, constants, outputs="y", dtype=np.float32):
    rng = np.random.default_rng(0)
    feeds, weights = (
        {
            name: rng.uniform(0.5, 2, each).astype(dtype) if isinstance(each, tuple) else each
            for name, each in given.items()
        }
        for given in (inputs, constants)
    )
    nodes = tuple(node(each) if isinstance(each, str) else each for each in nodes)
    types = {name: TensorType.of(array) for name, array in feeds.items()}
    return Graph(nodes, types, tuple(outputs.split()), weights), feeds


def running(graph):
    return [each.op for each in graph.nodes if graph.constant_names.isdisjoint(each.outputs)]


@pytest.mark.parametrize(
    ("profile", "nodes", "inputs", "constants", "expected"),
    [
        (GLOW, ["Conv x w b -> t", NORM], IMAGE, CONV | STATISTICS, "Conv"),
        (GLOW, ["Conv x w -> u", "Mul c u -> t", NORM], IMAGE, CONV | STATISTICS | {"c": (3, 1, 1)}, "Conv"),
        (GLOW, ["Conv x w -> t", "Sub t c -> u", "Div u c -> y"], IMAGE, CONV | {"c": ()}, "Conv"),
        (
            GLOW,
            ["Relu x -> t", NORM.replace("> y", "> u"), "Add u c -> y"],
            IMAGE,
            STATISTICS | {"c": (1, 3, 1, 1)},
            "Relu BatchNormalization",
        ),
        (
            GLOW,
            ["Conv x w -> t", node("Transpose t -> u", perm=(0, 2, 3, 1)), "Mul u b -> y"],
            IMAGE,
            CONV,
            "Conv Transpose",
        ),
        (
            GLOW,
            ["LayerNormalization x g -> t", "Mul t g -> u", "Add u g -> y"],
            ROWS,
            {"g": (6,)},
            "LayerNormalization",
        ),
        (GLOW, [node("LayerNorm x -> t", epsilon=0.1), "Add t g -> y"], ROWS, {"g": (1, 6)}, "LayerNorm"),
        (GLOW, ["MatMul x w -> t", "Add b t -> y"], ROWS, {"w": (6, 4), "b": (4,)}, "Gemm"),
        (
            GLOW,
            ["MatMul x w -> t", "Add t b -> y"],
            ROWS,
            {"w": (6, 2), "b": np.float32([[1, 2]] * 4)},
            "Gemm",
        ),
        (GLOW, ["MatMul x w -> t", "Add t b -> y"], {"x": (1, 6), "b": (4,)}, {"w": (6, 4)}, "Gemm"),
        (NNPI, ["LayerNorm x -> t", "Mul g t -> u", "Add u g -> y"], ROWS | {"g": (6,)}, {}, "LayerNorm"),
    ],
)
def test_merging_keeps_the_meaning(profile, nodes, inputs, constants, expected):
    graph, feeds = build(nodes, inputs, constants)
    rewritten = rewrite(graph, profile)
    assert running(rewritten) == expected.split()
    assert (rewritten.inputs, rewritten.outputs) == (graph.inputs, graph.outputs)
    before, after = (fakelowp.run(each, feeds, "exact")["y"] for each in (graph, rewritten))
    np.testing.assert_allclose(after, before, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("profile", "nodes", "inputs", "constants", "outputs"),
    [
        (GLOW, ["Conv x w b -> t", NORM], IMAGE, CONV | STATISTICS, "y t"),
        (GLOW, ["Conv x w b -> t", NORM], IMAGE | {"b": (3,)}, {"w": CONV["w"]} | STATISTICS, "y"),
        (GLOW, [node("Conv x w b -> t", "nnpi"), NORM], IMAGE, CONV | STATISTICS, "y"),
        (GLOW, ["Conv x w b -> t", node(NORM, "nnpi")], IMAGE, CONV | STATISTICS, "y"),
        (GLOW, ["Conv x w -> t", "Mul t b -> y"], IMAGE, CONV, "y"),  # one value for each column
        (GLOW, ["Conv x w -> t", "Sub c t -> y"], IMAGE, CONV | {"c": ()}, "y"),
        (GLOW, ["MatMul x w -> t", "Add t b -> y"], ROWS, {"w": (6, 4), "b": (4, 1)}, "y"),
        (GLOW, ["MatMul x w -> t", "Add t b -> y"], ROWS | {"b": (4,)}, {"w": (6, 4)}, "y"),
        (NNPI, ["LayerNorm x -> t", "Mul t g -> u", "Add u g -> y"], ROWS, {"g": (4, 1)}, "y"),
        (NNPI, ["LayerNorm x -> t m", "Mul t m -> u", "Add u m -> y"], {"x": (1, 1)}, {}, "y"),
    ],
)
def test_a_graph_that_does_not_match_is_returned_as_it_is(profile, nodes, inputs, constants, outputs):
    graph, _ = build(nodes, inputs, constants, outputs)
    assert rewrite(graph, profile) is graph


def test_folding_leaves_a_half_graph_half():
    graph, feeds = build(["Conv x w b -> t", NORM], IMAGE, CONV | STATISTICS, dtype=np.float16)
    assert not is_mixed(rewrite(graph, GLOW))
    assert fakelowp.run(graph, feeds, "reference:glow")["y"].dtype == np.float16


def test_a_folded_constant_is_rounded_once_wherever_it_is_read():
    nodes = ["Mul c c -> y", "Sub y one -> d", node("Concat y x -> z", axis=0)]
    c, one = np.float32([1 + 2**-12]), np.float32([1])
    graph, feeds = build(nodes, {"x": one}, {"c": c, "one": one}, "y d z")
    results = fakelowp.run(graph, feeds, "reference:glow")
    assert results["y"] == np.float16(c * c) == results["z"][0]
    assert results["d"] == 2**-11


QUANTIZATION = {"s": np.float32(0.1)[...], "z": np.int32(3)[...]}


def test_a_quantise_pair_vanishes_under_glow_only():
    graph, feeds = build(
        ["Int8Quantize x s z -> q", "Int8Dequantize q s z -> y", "Neg y -> n"], ROWS, QUANTIZATION, "y n"
    )
    results = fakelowp.run(graph, feeds, "reference:glow")
    assert np.array_equal(results["y"], feeds["x"])
    assert np.array_equal(results["n"], -np.float16(feeds["x"]))
    assert rewrite(graph, NNPI) is graph


def test_nnpi_fuses_an_affine_layer_norm_with_its_quantiser_and_keeps_the_statistics():
    nodes = ["LayerNorm x -> t m", "Mul t g -> u", "Add u g -> v", "Int8Quantize v s z -> y"]
    graph, _ = build(nodes, ROWS, QUANTIZATION | {"g": (6,)}, "y m")
    (fused,) = rewrite(graph, NNPI).nodes
    assert (fused.op, fused.inputs, fused.outputs) == (
        "LayerNormInt8Quantize",
        ("x", "s", "z", "g", "g"),
        ("y", "m"),
    )


def test_glow_supplies_its_own_defaults_only_where_none_is_given():
    graph, _ = build(["LayerNorm x -> t", node("LayerNorm t -> y", epsilon=0.5)], ROWS, {})
    assert [each.attributes["epsilon"] for each in rewrite(graph, GLOW).nodes] == [np.float32(1e-3), 0.5]
    assert rewrite(graph, replace(GLOW, rewrites=())) is graph


def test_a_product_of_integers_stays_a_matmul():
    graph, feeds = build(["MatMul x w -> t", "Add t b -> y"], ROWS, {"w": (6, 2), "b": (2,)}, dtype=np.int32)
    want = feeds["x"] @ graph.constants["w"] + graph.constants["b"]
    np.testing.assert_array_equal(fakelowp.run(graph, feeds, "reference:glow")["y"], want, strict=True)


@pytest.mark.parametrize("backend", ["reference:fp16", "emulator:fp16", "reference:glow"])
def test_a_resize_keeps_its_shape_when_the_graph_computes_its_scales(backend):
    nodes = ["Neg x -> t", "Reciprocal ten -> s", node("Concat one s -> scales", axis=0)]
    nodes += [Node("Resize", ("t", "", "scales"), ("y",))]
    constants = {"one": np.float32([1]), "ten": np.float32([10])}
    graph, feeds = build(nodes, {"x": (1, 100)}, constants)
    y = fakelowp.run(graph, feeds, backend)["y"]
    assert y.shape == (1, 10) and np.isin(y, -feeds["x"].astype(np.float16)).all()
    assert not fakelowp.scan(graph, feeds).harmful


@pytest.mark.parametrize("backend", ["reference:fp16", "emulator:fp16"])
def test_a_range_of_floats_keeps_its_length(backend):
    nodes = [node("Cast count -> limit", to=1), "Range zero limit one -> t", "Neg t -> y"]
    constants = {"zero": np.array(0, np.float32), "one": np.array(1, np.float32)}
    graph, feeds = build(nodes, {"count": np.array(2051)}, constants)
    y = fakelowp.run(graph, feeds, backend)["y"]
    np.testing.assert_array_equal(y, -np.arange(2051).astype(np.float16))
