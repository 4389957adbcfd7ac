"""A pass has shown something, says how much, and no rearrangement excuses an impossible result."""

import json
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import fakelowp
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.model import single_node
from tests.checking.cases import FLUSHING, Device, chain, cli, matmul, mismatch, normal, saved

f16, f32 = np.float16, np.float32
HOSTILE = "y\x1b[2J\nPass\u2028"


def model(text, **constants):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()
    )
    return parsed


class Answering:
    """A backend whose outputs are these arrays."""

    name = "device"

    def __init__(self, *answers):
        self.answers = answers

    def supports(self, node, graph):
        return True

    def compile(self, graph):
        return lambda feeds: dict(zip(graph.outputs, self.answers, strict=False))


def verdict(*arguments):
    try:
        fakelowp.check(*arguments)
    except fakelowp.Mismatch:
        return "wrong"
    except fakelowp.Error as error:
        assert str(error).startswith("Inconclusive"), error
        return "inconclusive"
    return "pass"


def verdict_on(answer, op, *inputs, criterion=None, **attributes):
    feeds = {f"x{at}": array for at, array in enumerate(inputs)}
    answers = answer if isinstance(answer, tuple) else (answer,)
    graph = single_node(op, feeds, "yz"[: len(answers)], **attributes)
    return fakelowp.checking.examine(graph, feeds, Answering(*answers), "exact", criterion).verdict


@pytest.fixture(autouse=True)
def no_search_for_an_explanation(monkeypatch):
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 0)


@pytest.mark.parametrize("criterion", ["bound", "bound:fp16"])
def test_a_softmax_of_zeros_is_wrong(criterion):
    x = normal(1, 128256, scale=0.1, dtype=f16)
    assert verdict_on(np.zeros_like(x), "Softmax", x, criterion=criterion) == "wrong answer"
    assert verdict_on(f16(np.exp(f32(x)) / np.exp(f32(x)).sum()), "Softmax", x, criterion=criterion) == "pass"


def test_the_sum_of_many_exponentials_may_not_overflow():
    x = np.zeros(70000, f16)
    assert verdict_on(f16([np.inf]), "ReduceLogSumExp", x) == "wrong answer"
    assert verdict_on(np.full_like(x, -np.inf), "LogSoftmax", x) == "wrong answer"


@pytest.mark.parametrize(("rows", "expected"), [(0, "pass"), (1, "inconclusive"), (9, "inconclusive")])
def test_a_few_ruined_rows_are_no_pass(rows, expected):
    norm = model(
        "(float16[100,64] x) => (float16[100,64] y)"
        "{ a = Mul(x, x) b = ReduceMean(a, last) c = Sqrt(b) y = Div(x, c) }",
        last=[1],
    )
    x = normal(100, 64)
    x[:rows] *= 600
    assert verdict(norm, f16(x), "emulator:fp16-acc32", "exact") == expected


@pytest.mark.parametrize(("kept", "expected"), [(1, "pass"), (5 / 6, "inconclusive"), (0.99, "inconclusive")])
def test_a_long_mean_is_judged_by_where_the_answer_lies(kept, expected):
    x = abs(normal(3 << 20))
    assert verdict_on(f32([x[: int(kept * x.size)].sum(dtype="f8") / x.size]), "ReduceMean", x) == expected


def test_an_answer_as_near_as_a_plain_run_is_right_however_wide_the_bound():
    result = fakelowp.check(*matmul(k=4000, dtype=f16), "emulator:fp16,lanes=2", "exact", "bound:fp16")
    assert result.comparison.undecided == 0
    assert 0.01 < result.comparison.margin_rel < 1


def test_large_columns_do_not_excuse_small_ones():
    a, b = normal(16, 2000, dtype=f16), normal(2000, 5, dtype=f16) * f16([30, 30, 30, 30, 0.01])
    right = f16(f32(a) @ f32(b))
    assert verdict_on(right, "MatMul", a, b, criterion="bound:fp16") == "pass"
    assert verdict_on(right * f16([1, 1, 1, 1, 0]), "MatMul", a, b, criterion="bound:fp16") == "inconclusive"


def test_stored_statistics_may_not_overflow():
    x, one, zero = np.tile(f16([400, -400]), 32)[None, None], f16([1]), f16([0])
    assert verdict_on(np.zeros_like(x), "InstanceNormalization", x, one, zero) == "wrong answer"
    assert verdict_on(x / 400, "InstanceNormalization", x, one, zero) == "pass"
    training = np.zeros_like(x), "BatchNormalization", x, one, zero, zero, one
    assert verdict_on(*training, training_mode=1) == "wrong answer"


@pytest.mark.parametrize(("scale", "mean"), [(1, 1000), (1000, 1)])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [(0, "pass"), (100, "inconclusive"), (-np.inf, "wrong answer"), (np.nan, "wrong answer")],
)
def test_folding_may_cost_digits_but_does_not_excuse_an_overflow(scale, mean, answer, expected):
    parameters = (f16([each]) for each in (scale, 0, mean, 1e-4))
    assert verdict_on(f16([[answer]]), "BatchNormalization", f16([[mean]]), *parameters) == expected


def test_a_profile_that_names_the_folded_formula_claims_its_overflow():
    case = (
        f16([[-np.inf]]),
        "BatchNormalization",
        f16([[1000]]),
        *(f16([each]) for each in (1, 0, 1000, 1e-4)),
    )
    assert verdict_on(*case, criterion="bound:fp16,batch_norm=fused") == "inconclusive"


def test_weights_that_overflow_when_folded_excuse_nothing():
    scaled = model(
        "(float16[1,1,1,1] x) => (float16[1,1,1,1] y) { h = Conv(x, w) y = Mul(h, s) }",
        w=np.full((1, 1, 1, 1), 512, f16),
        s=f16([512]),
    )
    x = np.full((1, 1, 1, 1), 2**-10, f16)
    graph, feeds = fakelowp.frontends.load_model(scaled, x)
    verdicts = [
        fakelowp.checking.examine(graph, feeds, Answering(np.full_like(x, got)), "exact").verdict
        for got in (256, np.inf)
    ]
    assert verdicts == ["pass", "wrong answer"]


def test_a_scaled_operand_may_not_overflow():
    a, b = f16([[60000]]), f16([[0.125]])
    assert verdict_on(f16([[30000]]), "Gemm", a, b, alpha=4.0) == "pass"
    assert verdict_on(f16([[np.inf]]), "Gemm", a, b, alpha=4.0) == "wrong answer"


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(1, "pass"), (1.3, "inconclusive"), (100, "wrong answer"), (np.nan, "wrong answer")],
)
def test_a_variance_in_one_pass_may_cost_digits_and_no_more(factor, expected):
    x = f32([[10001, 9999] * 4])
    assert verdict_on((x - 10000) * f32(factor), "LayerNormalization", x, np.ones(8, f32)) == expected


def test_nan_for_zero_is_no_pass():
    case = "BatchNormalization", f16([[0]]), *[f16([0])] * 4
    assert verdict_on(f16([[np.nan]]), *case, epsilon=1e-12) == "inconclusive"
    assert verdict_on(f16([[0]]), *case, epsilon=1e-12) == "pass"


def test_div_may_multiply_by_a_rounded_reciprocal_that_does_not_overflow():
    a, b = normal(500, dtype=f16), 3 + normal(500, scale=0.5, dtype=f16)
    assert (a * (1 / b) != a / b).any()
    assert verdict_on(a * (1 / b), "Div", a, b) == "pass"
    assert verdict_on(a / b * f16(1.003), "Div", a, b) == "wrong answer"
    assert verdict_on(f16([np.inf]), "Div", f16([1e-6]), f16([1e-6])) == "wrong answer"


def test_only_a_maximum_may_be_named_by_max_pool():
    x = f16([[[5, 1, 2, 5]]])
    verdicts = [
        verdict_on((f16([[[5]]]), np.int64([[[at]]])), "MaxPool", x, kernel_shape=(4,)) for at in range(4)
    ]
    assert verdicts == ["pass", "wrong answer", "wrong answer", "pass"]


@pytest.mark.parametrize(
    ("last", "dtype", "verdicts"),
    [
        ("y = ArgMax(s)", np.int64, {0: "pass", 1: "wrong answer", 2: "pass"}),
        (
            "t = ReduceMax(s) c = Greater(t, limit) y = Where(c, low, high)",
            f16,
            {-4: "pass", 0: "wrong answer", 4: "pass"},
        ),
        ("t = ReduceMax(s) u = Sub(t, limit) y = Sign(u)", f16, {1: "pass", -2: "wrong answer"}),
    ],
)
def test_either_side_of_a_close_call_is_right_and_nothing_between(last, dtype, verdicts):
    kind = "int64" if dtype is np.int64 else "float16"
    close = model(
        f"(float16[3] x) => ({kind}[1] y) {{ s = Add(x, small) {last} }}",
        small=f16([0, 0, 1]),
        limit=f16([2048]),
        low=f16([-4]),
        high=f16([4]),
    )
    graph, feeds = fakelowp.frontends.load_model(close, f16([2048, 0, 2048]))
    for got, expected in verdicts.items():
        answer = Answering(np.array([got], dtype))
        assert fakelowp.checking.examine(graph, feeds, answer, "exact").verdict == expected, got


@pytest.mark.parametrize("backend", ["emulator:nnpi", "exact"])
@pytest.mark.parametrize(("x", "why"), [([], "empty"), ([np.nan], "all NaN")])
def test_judging_nothing_is_an_error(tmp_path, backend, x, why):
    feeds = {"x": f32(x)}
    graph = single_node("Abs", feeds)
    with pytest.raises(fakelowp.Error, match=f"No number was judged, since the outputs are {why}"):
        fakelowp.check(graph, feeds, backend)
    result = cli("check", *saved(tmp_path, graph, feeds), "--backend", backend, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (2, False)
    assert why in str(fakelowp.compare(feeds, feeds))


@pytest.mark.parametrize(
    ("criterion", "margins"),
    [("exact", (0, 0)), ("ulp:2", (2**-7, 2**-9)), ("allclose:0.25,1", (2, 1.25))],
)
def test_a_comparison_says_what_could_have_slipped_by(criterion, margins):
    result = fakelowp.compare(f16([1, 4]), f16([1, 4]), criterion)
    assert (result.undecided, result.margin_abs, result.margin_rel) == (0, *margins)
    assert "0 of 2 elements undecided" in str(result)


def test_the_margin_of_a_pass_is_true(tmp_path):
    graph, feeds = matmul(1, 3000, 1, dtype=f16)
    options = "--backend", "emulator:fp16-acc32", "--against", "exact", "--criterion", "bound:fp16"
    arguments = "check", *saved(tmp_path, graph, feeds), *options
    margin = json.loads(cli(*arguments, "--json").stdout)["margin_abs"]
    assert f"0 of 1 elements undecided. An error of up to {margin:.3g} absolute" in cli(*arguments).stdout
    exact = fakelowp.run(graph, feeds, "exact")["y"]
    verdicts = [
        verdict_on(f16(exact + share * margin), "MatMul", *feeds.values(), criterion="bound:fp16")
        for share in (0.9, 1.1)
    ]
    assert verdicts == ["pass", "inconclusive"]


def test_a_pass_counts_what_is_neither_near_nor_far():
    ones = np.ones((2, 4096), f16)
    graph = Graph(
        (Node("ReduceMean", ("x", "axes"), ("y",)),),
        {"x": TensorType.of(ones)},
        ("y",),
        {"axes": np.int64([1])},
    )
    result = fakelowp.check(graph, ones, Answering(f16([[1], [1.01]])), "exact", "bound:fp16")
    assert "1 of 2 elements undecided" in result.report()
    assert result.to_json()["undecided"] == 1


def assert_plain(text):
    assert "\x1b" not in text and "\u2028" not in text and "\nPass" not in text
    assert "\\x1b[2J" in text


def test_names_stay_text(tmp_path):
    graph, feeds = chain()
    renamed = {name: name + HOSTILE for name in ("r", "s", "y")}
    nodes = tuple(
        replace(
            node,
            inputs=tuple(renamed.get(name, name) for name in node.inputs),
            outputs=tuple(renamed.get(name, name) for name in node.outputs),
            name=node.name + HOSTILE,
            module=HOSTILE,
        )
        for node in graph.nodes
    )
    graph = replace(graph, nodes=nodes, outputs=(renamed["y"],), name=HOSTILE)
    caught = mismatch(graph, feeds, FLUSHING, "reference:nnpi")
    assert_plain(str(caught))
    assert_plain(cli("replay", caught.dump).output)
    assert_plain(fakelowp.check(graph, feeds).report())
    assert_plain(cli("run", *saved(tmp_path, graph, feeds), "--output", tmp_path / "out.npz").output)
    assert_plain(str(fakelowp.compare({HOSTILE: f16(1)}, {HOSTILE: f16(2)})))

    def negated(outputs, graph):
        return {name: -array for name, array in outputs.items()}

    assert_plain(str(mismatch(graph, feeds, Device(tamper=negated), "reference:nnpi", "exact")))


@pytest.mark.parametrize("field", ["op_type", "domain"])
def test_an_operators_name_stays_text(field):
    unknown = model("(float[1] x) => (float[1] y) { y = Relu(x) }")
    setattr(unknown.graph.node[0], field, HOSTILE)
    with pytest.raises(fakelowp.Error) as caught:
        fakelowp.check(unknown, f32([1]))
    assert_plain(str(caught.value))
