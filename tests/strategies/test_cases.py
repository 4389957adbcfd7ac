from collections import Counter
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis.extra.numpy import array_shapes

import fakelowp
from fakelowp.frontends.caffe2.operators.fakes import FAKES
from fakelowp.graph.inference import static_shape
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import REWRITES, load_profile
from fakelowp.records import Trait, names_with
from fakelowp.strategies import REGIMES, case_at, cases, operators, tensors
from fakelowp.strategies.sketch import nets

QUICK = settings(max_examples=40, derandomize=True, database=None, deadline=None)


def contents(case):
    nodes = [(node.op, node.inputs, dict(node.attributes), node.pinned) for node in case.graph.nodes]
    return nodes, {name: (array.shape, array.tobytes()) for name, array in case.tensors.items()}


def test_every_operator_and_every_fake_operator_has_cases():
    assert {
        *names_with(Trait.COMPUTES),
        *FAKES,
        "FC",
        "SpatialBN",
        "BatchMatMul",
        "Sqr",
        "MLP",
        "DLRM",
    } <= set(operators())


@pytest.mark.parametrize("operator", operators())
def test_cases_are_valid_and_contain_their_operator(operator):
    for index in range(4 if operator in FAKES else len(REGIMES)):
        case = case_at(operator, 5, index, dtype=[None, "fp16"][index % 2])
        outputs = fakelowp.run(case.graph, case.feeds, "reference:nnpi")
        for name, array in outputs.items():
            assert static_shape(case.graph.types[name]) in (array.shape, None), case
        assert operator not in names_with(Trait.COMPUTES) or operator in {
            node.full_op for node in case.graph.nodes
        }
        assert all(bool(node.pinned) == (operator in FAKES) for node in case.graph.nodes)


def test_a_case_depends_on_its_operator_seed_and_index_alone():
    first = [contents(case_at("Graph", 1, index)) for index in range(20)]
    assert first == [contents(case_at("graph", 1, index)) for index in reversed(range(20))][::-1]
    assert all(each != contents(case_at("Graph", 2, index)) for index, each in enumerate(first))


@pytest.mark.parametrize("name", REWRITES)
def test_some_net_triggers_each_rewrite(name):
    profile = replace(load_profile("nnpi"), rewrites=(name,))

    def changes(case):
        after = replace(case, graph=rewrite(case.graph, profile))
        return contents(after)[0] != contents(case)[0]

    assert any(changes(case_at(net, 0, index)) for index in range(40) for net in (*nets.all, "Sum"))


def test_sums_are_empty_odd_long_and_on_both_sides_of_each_boundary():
    terms = Counter(case_at("MatMul", 0, index).feeds["x"].shape[-1] for index in range(600))
    assert {0, 1, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 2049} <= terms.keys()


@pytest.mark.parametrize(("format", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_short_sweep_of_a_unary_operator_tries_every_input(format, dtype):
    [case] = [
        case
        for index in range(12)
        if (case := case_at("Exp", 3, index, format=format)).regime == "exhaustive"
    ]
    with np.errstate(invalid="ignore"):
        x = case.feeds["x"].astype(dtype)
        numbers = np.unique(x[~np.isnan(x)].view(np.uint16))
    assert x.size == 65536
    assert len(numbers) == 65536 - 2 * (2 ** ml_dtypes.finfo(dtype).nmant - 1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_regimes_fit_the_format(dtype):
    limits = ml_dtypes.finfo(dtype)

    def values(regime):
        drawn = (
            case_at("Neg", 0, i, format=np.dtype(dtype).name, dtype="fp32", regime=regime) for i in range(30)
        )
        return np.concatenate([case.feeds["x"].ravel() for case in drawn]).astype(np.float64)

    small, large, ties, odd = map(values, ("subnormal", "near_overflow", "ties", "non_finite"))
    assert ((small != 0) & (abs(small) < float(limits.smallest_normal))).any()
    assert (abs(large) == float(limits.max)).any()
    assert (abs(large) > float(limits.max)).any()
    assert (abs(np.frexp(ties)[0]) * 2 ** (limits.nmant + 1) % 1 == 0.5).any()
    assert np.isnan(odd).any()
    assert {np.inf, -np.inf} <= set(odd)


def test_cancelling_sums_leave_nothing():
    drawn = (case_at("ReduceSum", 0, index, regime="cancellation").feeds["x"] for index in range(60))
    rows = [x.astype(np.float64) for x in drawn if x.ndim == 1 and x.size > 8]
    assert rows
    assert all(abs(row.sum()) <= abs(row).max() / 100 for row in rows)


def test_random_graphs_branch_and_vary():
    graphs = [case_at("Graph", 0, index, dtype="fp16").graph for index in range(100)]
    assert len({node.op for graph in graphs for node in graph.nodes}) > 40
    assert any(graph.uses[name] > 1 for graph in graphs for name in graph.producers)
    assert {type.dtype.name for graph in graphs for type in graph.inputs.values()} <= {"float16", "int64"}


@QUICK
@given(cases("SpatialBN", "Conv", "Graph"))
def test_hypothesis_draws_cases_that_can_be_checked(case):
    assert fakelowp.check(case.graph, case.feeds, "reference:fp16", "reference:fp16").ok


def test_hypothesis_shrinks_a_case():
    options = settings(QUICK, max_examples=300, phases=[Phase.generate, Phase.shrink])
    case = find(cases("MatMul"), lambda case: case.feeds["x"].shape[-1] > 4, settings=options)
    assert (case.regime, case.feeds["x"].shape, case.feeds["b"].shape) == ("integers", (1, 5), (5, 1))


@QUICK
@given(tensors(array_shapes(min_dims=2, max_dims=2), dtype=np.float16), tensors((), regime="zeros"))
def test_tensors_have_the_shape_and_type_asked_for(matrix, scalar):
    assert (matrix.ndim, matrix.dtype, scalar.shape, scalar.dtype) == (2, np.float16, (), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"operator": "SpacialBN"}, "did you mean 'SpatialBN'"),
        ({"regime": "subnormals"}, "did you mean 'subnormal'"),
        ({"regime": "exhaustive"}, "unknown regime"),
        ({"dtype": "tf32"}, "not a float type"),
        ({"dtype": np.int32}, "not a float type"),
        ({"format": "fp61"}, "unknown format"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(fakelowp.Error, match=message):
        case_at(**{"operator": "Add", "seed": 0, "index": 0, **arguments})
