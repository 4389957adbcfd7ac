"""A wrong answer fails, and a bound that is too wide does not pass."""

import ml_dtypes
import numpy as np
import pytest

from fakelowp.backends import load_backend
from fakelowp.comparison.bound import judge
from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.profiles import parse_format
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import DEFAULT
from tests.reference.running import one_node, run

half = np.float16


def verdict_on(graph, feeds, outputs, profile=None):
    judgements = judge(graph, feeds, outputs, profile).values()
    if not all(each.ok.all() for each in judgements):
        return "fail"
    return "pass" if all(each.meaningful for each in judgements) else "inconclusive"


def verdict(got, op, *inputs, profile=None, **attributes):
    return verdict_on(*one_node(op, *inputs, **attributes), {"y": np.asarray(got)}, profile)


def normal(seed, *shape):
    return half(np.random.default_rng(seed).normal(size=shape))


def graph_of(feeds, nodes, outputs=("y",), **constants):
    inputs = {name: TensorType.of(array) for name, array in feeds.items()}
    return Graph(
        tuple(Node(op, tuple(reads.split()), (name,)) for name, op, reads in nodes),
        inputs,
        outputs,
        constants,
    )


def test_nan_does_not_slip_through():
    assert verdict(half([np.nan]), "Abs", half([1])) == "fail"
    assert verdict(half([1]), "Abs", half([np.nan])) == "fail"


def test_correlation_does_not_hide_a_wrong_function():
    assert not judge(*one_node("Relu", half([1, 2, 3, 4])), {"y": half([3, 5, 7, 9])})["y"].ok.any()


def test_cancellation_passes_only_for_a_half_accumulator():
    terms = half([2048, 1, -2048])
    assert verdict(half([0]), "ReduceSum", terms, profile="fp16") == "pass"
    assert verdict(half([0]), "ReduceSum", terms) == "fail"
    assert verdict(half([1]), "ReduceSum", terms) == "pass"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("profile", "length"), [(None, 512), ("fp16", 24), ("h100", 512)])
def test_a_dropped_term_fails(profile, length, seed):
    a, b, backend = normal(seed, 4, length), normal(seed + 9, length, 4), f"reference:{profile or 'nnpi'}"
    assert verdict(run(backend, "MatMul", a, b), "MatMul", a, b, profile=profile) == "pass"
    assert verdict(run(backend, "MatMul", a[:, 1:], b[1:]), "MatMul", a, b, profile=profile) == "fail"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("MatMul", [(4, 32), (32, 4)]),
        ("Gemm", [(4, 32), (32, 4), (4,)]),
        ("Conv", [(1, 4, 5, 5), (2, 4, 3, 3)]),
        ("GlobalAveragePool", [(2, 4, 8, 8)]),
    ],
)
def test_a_half_accumulator_claimed_as_fp32_fails(op, shapes, seed):
    inputs = [normal(seed + 9 * i, *shape) for i, shape in enumerate(shapes)]
    got = run("reference:fp16,fma=true", op, *inputs)
    assert verdict(got, op, *inputs) == "fail"
    assert verdict(got, op, *inputs, profile="fp16") == "pass"


@pytest.mark.parametrize("profile", [None, "fp16"])
@pytest.mark.parametrize(
    ("op", "parameters"),
    [("LayerNormalization", [1, 0]), ("RMSNormalization", [1]), ("BatchNormalization", [1, 0, 0, 0.01])],
)
def test_a_wrong_epsilon_fails(op, parameters, profile):
    inputs = [normal(0, 4, 16) / 10, *(np.full(16, value, half) for value in parameters)]
    for epsilon, expected in ((1e-5, "pass"), (1e-3, "fail")):
        assert (
            verdict(run("reference:fp16-acc32", op, *inputs, epsilon=epsilon), op, *inputs, profile=profile)
            == expected
        )


def test_a_result_one_step_off_fails():
    a, b = normal(0, 100), normal(1, 100)
    assert verdict(run("reference:fp16,rounding=toward_zero", "Mul", a, b), "Mul", a, b) == "fail"


@pytest.mark.parametrize("op", DEFAULT)
def test_every_operator_catches_an_error_of_a_tenth(op):
    verdicts = []
    for index in range(3):
        case = case_at(op, 0, index, dtype="fp16", regime="ordinary")
        outputs = load_backend("reference:fp16-acc32").compile(case.graph)(case.feeds)
        name = case.graph.outputs[0]
        if outputs[name][np.isfinite(outputs[name])].any():
            wrong = outputs[name] ^ 16 if outputs[name].dtype.kind in "iu" else outputs[name] * 1.1
            verdicts.append(verdict_on(case.graph, case.feeds, {name: wrong}))
    assert "fail" in verdicts and "pass" not in verdicts


@pytest.mark.parametrize(
    ("terms", "profile", "legitimate"),
    [
        ([60000, 60000, -60000], None, {60000}),
        ([60000, 60000, -60000], "fp16", {60000, np.inf}),
        ([60000, 60000, -60000, -60000], "fp16", {0, np.inf, -np.inf, np.nan}),
        ([60000, 60000], None, {np.inf}),
        ([np.inf, 1], None, {np.inf}),
        ([np.inf, -np.inf], None, {np.nan}),
        ([np.inf, -60000, -60000], "fp16", {np.inf, np.nan}),
    ],
)
def test_infinity_and_nan_are_allowed_only_where_some_order_gives_them(terms, profile, legitimate):
    for got in (0, 60000, 65504, np.inf, -np.inf, np.nan):
        expected = "pass" if got in legitimate else "fail"
        if expected == "pass" and not np.isfinite(got) and abs(sum(terms)) <= 60000:
            expected = "inconclusive"
        assert verdict(half([got]), "ReduceSum", half(terms), profile=profile) == expected, got


def test_products_may_overflow_the_accumulator_before_they_are_added():
    a, b = np.float32([1.5, 4.25e37]), np.float32([2.98e38, -8.5e37])
    assert verdict(np.float32(np.nan), "MatMul", a, b) == "inconclusive"
    assert verdict(np.float32(0), "MatMul", a, b) == "fail"


def test_flushing_passes_only_when_it_is_claimed():
    operands = np.full(4, 2**-15, half), np.full(4, 1024, half)
    assert verdict(half(0), "MatMul", *operands) == "fail"
    assert verdict(half(0), "MatMul", *operands, profile="fp16,subnormals=flush") != "fail"


def test_products_may_underflow():
    tiny = np.full(64, 2**-13, half)
    assert verdict(half(0), "MatMul", tiny, tiny, profile="fp16") == "pass"
    assert verdict(half(0), "MatMul", tiny, tiny) == "fail"


def test_a_bound_that_is_too_wide_is_inconclusive():
    ones, stalled = np.ones((1, 1, 64, 64), half), np.full((1, 1, 1, 1), 0.5, half)
    assert verdict(stalled, "GlobalAveragePool", ones) == "fail"
    assert verdict(stalled, "GlobalAveragePool", ones, profile="fp16") == "inconclusive"
    assert verdict(-stalled, "GlobalAveragePool", ones, profile="fp16") == "fail"


def test_a_chain_may_or_may_not_round_between_nodes():
    feeds = {"x": half([2048]), "one": half([1])}
    graph = graph_of(feeds, [("sum", "Add", "x one"), ("y", "Sub", "sum x")])
    assert [verdict_on(graph, feeds, {"y": half([got])}) for got in (0, 1, 16)] == ["pass", "pass", "fail"]


def test_observed_intermediates_keep_a_deep_graph_conclusive():
    feeds, weights = {"h0": normal(0, 2, 64)}, normal(1, 64, 64) / 8
    nodes = [(f"h{i + 1}", "MatMul", f"h{i} w") for i in range(8)]
    every = graph_of(feeds, nodes, tuple(name for name, *_ in nodes), w=weights)
    outputs = load_backend("reference:fp16-acc32").compile(every)(feeds)
    spoilt = {"h8": outputs["h8"] * half(1.2)}
    assert verdict_on(every.pruned(["h8"]), feeds, spoilt) == "inconclusive"
    assert verdict_on(every, feeds, outputs | spoilt) == "fail"
    assert verdict_on(every, feeds, outputs) == "pass"


@pytest.mark.parametrize("claim", [parse_format("fp16"), "fp16"])
def test_a_converted_graph_may_go_on_from_an_output_before_its_rounding(claim):
    feeds = {"x": np.float32([2048]), "one": np.float32([1])}
    graph = graph_of(feeds, [("sum", "Add", "x one"), ("y", "Sub", "sum x")], ("sum", "y"))

    def passes(stored, got):
        return judge(graph, feeds, {"sum": np.float32([stored]), "y": np.float32([got])}, claim)["y"].ok.all()

    assert [passes(2048, got) for got in (0, 1, 16)] == [True, True, False]


def test_a_normalisation_that_cancels_does_not_pass_zeros():
    x, scale, bias = half([[[1000, 1002, 998, 1001]]]), half([1]), half([0])
    assert verdict(np.zeros_like(x), "InstanceNormalization", x, scale, bias) == "inconclusive"


def test_a_computed_index_can_gather():
    feeds = {"x": half([0.1, 2.3, 0.7])}
    nodes = [("e", "Exp", "x"), ("best", "ArgMax", "e"), ("y", "Gather", "labels best")]
    graph = graph_of(feeds, nodes, labels=half([5, 6, 7]))
    assert [verdict_on(graph, feeds, {"y": half([got])}) for got in (6, 7)] == ["pass", "fail"]


def test_large_integers_must_be_equal():
    feeds = {"x": np.int64([2**60 + 1])}
    graph = graph_of(feeds, [("y", "Add", "x x")])
    assert [verdict_on(graph, feeds, {"y": np.int64([2**61 + n])}) for n in (2, 3)] == ["pass", "fail"]


def test_a_range_may_add_its_step_repeatedly():
    zero, step, one = np.float32([0, 0.1, 1])
    added = np.cumsum([zero, *[step] * 99], dtype=np.float32)
    assert verdict(added, "Range", zero, 10 * one, step) == "pass"
    assert verdict(added * np.float32(1.001), "Range", zero, 10 * one, step) == "fail"
    whole = np.arange(4096, dtype=np.float32)
    assert verdict(whole, "Range", zero, 4096 * one, one) == "pass"
    assert verdict(whole * np.float32(1 + 2**-23), "Range", zero, 4096 * one, one) == "fail"


def test_a_comparison_that_could_go_either_way_allows_both_branches():
    feeds = {"x": half([2048, 4]), "one": half([1, 1]), "a": half([100, 100]), "b": half([101, 101])}
    nodes = [("sum", "Add", "x one"), ("grew", "Greater", "sum x"), ("y", "Where", "grew a b")]
    judgement = judge(graph_of(feeds, nodes), feeds, {"y": half([101, 101])})["y"]
    assert judgement.ok.tolist() == [True, False]


def test_a_format_claims_the_converted_graph():
    x, rounded = np.float32([1 + 2**-12]), np.float32([1])
    assert verdict(rounded, "Relu", x) == "fail"
    assert verdict(rounded, "Relu", x, profile=parse_format("fp16")) == "pass"


def test_a_converted_mask_may_keep_its_lowest_value():
    feeds = {"x": np.float32([1])}
    graph = graph_of(feeds, [("y", "Mul", "x lowest")], lowest=np.float32([np.finfo(np.float32).min]))
    assert verdict_on(graph, feeds, {"y": np.float32([-65504])}, "fp16") != "fail"
    assert verdict_on(graph, feeds, {"y": np.float32([-60000])}, "fp16") == "fail"


def test_a_wrong_shape_fails():
    assert verdict(half([[1]]), "Abs", half([1])) == "fail"


def test_a_custom_operator_has_no_bound():
    graph = Graph((Node("Mine", ("x",), ("y",), domain="custom"),), {"x": TensorType()}, ("y",))
    with pytest.raises(Unsupported, match="Mine"):
        judge(graph, {"x": half([1])}, {"y": half([1])})


@pytest.mark.parametrize(("code", "dtype"), [(3, np.int8), (22, ml_dtypes.int4)])
def test_a_cast_to_integers_is_free_only_out_of_range(code, dtype):
    graph, feeds = one_node("Cast", [2.7, 2.7, 1000], to=code)
    assert judge(graph, feeds, {"y": np.array([2, 3, 5], dtype)})["y"].ok.tolist() == [True, False, True]


def test_hardmax_of_a_row_with_nan_is_undefined_and_other_rows_are_not():
    x = half([[1, np.nan, 2], [3, 3, 1]])
    assert verdict(half([[0, 0, 0], [1, 0, 0]]), "Hardmax", x) == "pass"
    assert verdict(half([[0, 1, 0], [0, 1, 0]]), "Hardmax", x) == "fail"
