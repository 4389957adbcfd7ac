"""One suite of operator cases, on the emulator against the reference."""

import tracemalloc

import numpy as np
import pytest

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.emulator import sums
from fakelowp.emulator.steps import lowers
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from fakelowp.profiles import KNOBS
from fakelowp.records import Trait, names_with, record_of
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import DEFAULT
from tests.bits import assert_same_bits

SUMMING = ("Conv", "ReduceMean", "AveragePool", "Softmax", "CumSum", "SparseLengthsReduce")
RECIPES = {
    "batch_norm": "BatchNormalization",
    "layer_norm": "LayerNormalization",
    "softmax": "Softmax",
    "sparse_lengths": "SparseLengthsReduce",
    "bias": "Gemm",
}


def assert_engines_agree(operator, profile, count=12):
    emulator, reference = (load_backend(f"{engine}:{profile}") for engine in ("emulator", "reference"))
    for index in range(count):
        case = case_at(operator, 7, index, format=str(emulator.profile.format))
        actual, expected = (backend.compile(case.graph)(case.feeds) for backend in (emulator, reference))
        for name in expected:
            assert_same_bits(actual[name], expected[name], f"{operator} {index} {name}")


def test_every_operator_has_a_lowering():
    assert set(lowers.all) == {name for name in names_with(Trait.COMPUTES) if not record_of(name).body}


@pytest.mark.parametrize("profile", ["nnpi", "glow", "fp16", "fp32"])
@pytest.mark.parametrize("operator", DEFAULT)
def test_every_operator(operator, profile):
    # The operators in a body are tested on their own.
    assert_engines_agree(operator, profile, 2 if record_of(operator).body else 12)


@pytest.mark.parametrize("profile", ["h100", "v100,accumulator=fp16", "bf16"])
@pytest.mark.parametrize("operator", names_with(Trait.PRODUCT))
def test_products(operator, profile):
    assert_engines_agree(operator, profile)


@pytest.mark.parametrize(
    "profile",
    [
        "fp16,rounding=down,subnormals=flush,overflow=saturate",
        "fp16,format=bf16,block=5,lanes=3,lane_fold=halves",
        "nnpi,rounding=toward_zero,order=pairwise",
        "fp16-acc32,format=e4m3,split=2",
    ],
)
@pytest.mark.parametrize("operator", [*SUMMING, "Sub", "Div", "Sqrt", "BatchNormalization", "LayerNorm"])
def test_knobs(operator, profile):
    assert_engines_agree(operator, profile)


@pytest.mark.parametrize(
    ("knob", "recipe"), [(knob, name) for knob in RECIPES for name in KNOBS[knob].values]
)
def test_recipes(knob, recipe):
    assert_engines_agree(RECIPES[knob], f"fp16,{knob}={recipe}", 24)


def test_weights_are_packed_once(monkeypatch):
    packed = []
    pack = sums.pack
    monkeypatch.setattr(sums, "pack", lambda *arguments: packed.append(1) or pack(*arguments))
    node = Node("Gemm", ("x", "w"), ("y",), {"transB": 1})
    graph = Graph((node,), {"x": TensorType()}, ("y",), {"w": np.ones((5, 3), np.float32)})
    program = load_backend("emulator").compile(graph)
    for rows in (1, 4, 9):
        assert_same_bits(
            program({"x": np.ones((rows, 3), np.float32)})["y"], np.full((rows, 5), 3, np.float32)
        )
    assert len(packed) == 1


def test_a_chain_of_elementwise_nodes_is_one_kernel(monkeypatch):
    from fakelowp.kernels import elementwise

    launches = []
    launch = elementwise.launch
    monkeypatch.setattr(elementwise, "launch", lambda *arguments: launches.append(1) or launch(*arguments))
    nodes = (Node("Mul", ("x", "x"), ("a",)), Node("Sub", ("x", "a"), ("b",)), Node("Relu", ("b",), ("y",)))
    program = load_backend("emulator:fp16").compile(Graph(nodes, {"x": TensorType()}, ("y",)))
    assert program({"x": np.float32([0.5, 2])})["y"].tolist() == [0.25, 0]
    assert len(launches) == 1


def test_steps_are_named_after_their_node():
    feeds = {"x": np.float32([[300, -300, 100, -100]]), "scale": np.ones(4, np.float32)}
    seen = {}
    program = load_backend("emulator:fp16").compile(single_node("LayerNormalization", feeds, ["norm"]))
    program(feeds, lambda node, name, array: seen.update({name: array}))
    assert seen["norm/square"].tolist() == [[np.inf, np.inf, 10000, 10000]]
    assert seen["norm/variance"] == np.inf


@pytest.mark.parametrize("operator", [*SUMMING, "LayerNormalization", "Gemm", "Add"])
def test_stochastic_rounding_repeats_under_one_seed(operator):
    def outputs(seed):
        cases = (case_at(operator, 0, index, regime="ordinary") for index in range(3))
        backend = f"emulator:fp16,rounding=stochastic,seed={seed}"
        results = (fakelowp.run(case.graph, case.feeds, backend) for case in cases)
        return np.concatenate([array.ravel() for result in results for array in result.values()])

    assert_same_bits(outputs(1), outputs(1))
    assert not np.array_equal(outputs(1), outputs(2))


def test_intermediates_are_freed_as_they_die():
    x = np.ones((1024, 8192), np.float32)
    nodes = tuple(Node("Sqrt", (f"t{i}",), (f"t{i + 1}",)) for i in range(12))
    program = load_backend("emulator:fp16").compile(Graph(nodes, {"t0": TensorType()}, ("t12",)))
    tracemalloc.start()
    program({"t0": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes


def test_a_shared_weight_is_flipped_anew_for_another_grouping():
    nodes = tuple(Node("ConvTranspose", ("x", "w"), (f"y{group}",), {"group": group}) for group in (1, 2))
    graph = Graph(nodes, {"x": TensorType()}, ("y1", "y2"), {"w": np.float32([[[2]], [[3]]])})
    outputs = fakelowp.run(graph, {"x": np.ones((1, 2, 1), np.float32)})
    assert (outputs["y1"].tolist(), outputs["y2"].tolist()) == ([[[5]]], [[[2], [3]]])
