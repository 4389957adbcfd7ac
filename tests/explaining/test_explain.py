import json
from dataclasses import replace

import numpy as np
import pytest

import fakelowp
from fakelowp.backends.builtin import Reference
from fakelowp.checking import examine, make_dump
from fakelowp.checking.explanation import explain_dump
from fakelowp.dumps import Side, write_dump
from fakelowp.errors import Crash
from fakelowp.explaining.changes import Change, _values_of, reaches
from fakelowp.explaining.wording import in_words
from fakelowp.graph.model import single_node
from fakelowp.profiles import KNOBS, load_profile
from fakelowp.records import Trait, names_with
from fakelowp.strategies import case_at
from tests.checking.cases import FLUSHING, Device, cli, matmul, mismatch, normal, subnormal_matmul


def dump_of(graph, feeds, device, against="reference:nnpi", criterion="exact"):
    finding = examine(graph, feeds, device, against, criterion)
    assert finding.failed
    return make_dump(finding)


def batch_norm():
    feeds = {"x": normal(2, 3, 4), **{name: np.abs(normal(3, seed=seed)) for seed, name in enumerate("sbmv")}}
    return single_node("BatchNormalization", feeds), feeds


def unary(op, *values):
    feeds = {"x": np.float32(values)}
    return single_node(op, feeds), feeds


@pytest.mark.parametrize(
    ("case", "base", "cause"),
    [
        (subnormal_matmul(), "nnpi", "subnormals=flush"),
        (matmul(), "nnpi", "input_rounding=toward_zero"),
        (matmul(scale=300), "nnpi", "overflow=inf"),
        (matmul(), "fp16", "fma=true"),
        (matmul(), "fp16", "block=6"),
        (matmul(), "fp16", "lanes=4"),
        (matmul(), "nnpi", "accumulator=fp16,block=6"),
        (matmul(), "nnpi", "fma=false,product_rounding=down"),
        (batch_norm(), "nnpi", "batch_norm=lowered"),
    ],
)
def test_the_true_cause_is_the_one_match(case, base, cause):
    dump = dump_of(*case, Device(f"reference:{base},{cause}"), f"reference:{base}")
    found = explain_dump(dump, 60, thorough=False)
    assert found.matches == [cause]
    assert f"({cause})" in found.sentence


def test_the_backends_own_name_and_profile_are_not_read():
    dump = dump_of(*subnormal_matmul(), FLUSHING)
    lie = Side("emulator:nnpi,rounding=up", load_profile("nnpi,rounding=up"))
    assert explain_dump(replace(dump, backend=lie), 60).matches == ["subnormals=flush"]


def test_against_exact_the_search_starts_from_the_graphs_own_type():
    dump = dump_of(*matmul(k=100, dtype=np.float16), Device("reference:fp16"), "exact", "bound")
    found = explain_dump(dump, 60)
    assert (found.base.name, found.matches) == ("fp16-acc32", ["profile=fp16"])


def test_a_device_on_the_other_side_is_the_one_explained():
    dump = dump_of(*matmul(), "emulator:nnpi", Device("reference:nnpi,rounding=up"))
    assert explain_dump(dump, 60).matches == ["rounding=up"]


def test_a_function_that_is_computed_and_not_looked_up():
    dump = dump_of(*unary("Sigmoid", *np.linspace(-12, 3, 50)), Device("reference:fp16-acc32"))
    assert explain_dump(dump, 60).matches == ["tables=none"]


def test_rivals_are_listed_and_the_written_case_tells_them_apart():
    # With four terms, several orders of summation are the same.
    truth = "reference:fp16,split=2"
    folder = write_dump(dump_of(*matmul(8, 4, 8), Device(truth), "reference:fp16"))
    result = cli("explain", folder, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 0
    assert {"split=2", "block=2", "order=pairwise"} <= set(found["matches"])
    case = found["tell_apart"]
    outputs = fakelowp.run(case["model"], case["inputs"], truth)
    fitting = [
        matches
        for name, matches in case["outcomes"].items()
        if fakelowp.compare(outputs, dict(np.load(folder / "tell-apart" / name))).ok
    ]
    assert fitting == [["split=2"]]


def changed(change):
    def tamper(outputs, graph):
        with np.errstate(all="ignore"):
            return {"y": np.asarray(change(outputs["y"]), np.float32)}

    return Device(tamper=tamper)


def relu(*shape):
    feeds = {"x": normal(*shape)}
    return single_node("Relu", feeds), feeds


@pytest.mark.parametrize(
    ("case", "fault", "pattern"),
    [
        (relu(3, 19), lambda y: y * (np.arange(19) < 16), "only in the last 3 of 19 columns"),
        (relu(2, 5, 3, 3), lambda y: y + (np.arange(5) == 2)[:, None, None], "only in channel 2 of 5"),
        (relu(6, 6), lambda y: y.T, "transposed: axes 0 and 1"),
        (relu(3, 6), lambda y: y.T, "as if transposed"),
        (relu(3, 12), lambda y: np.roll(y, 1, 1), "columns shifted by 1 toward the end"),
        (relu(3, 12), lambda y: y / 2, "0.5 times what it should be"),
        (unary("Relu", 1, 40000), lambda y: np.where(y > 32768, 32768, y), "only near overflow"),
        (unary("Relu", 1.5), lambda y: np.where(y == 1.5, 1.5 + 2**-10, y), "never off by more than 1 ULP"),
        # Alone, each of these two cases has a perfect explanation in flushing.
        (unary("Neg", 0), lambda y: y + 0.0, "only in the sign of zero"),
        (unary("Relu", 2**-20), lambda y: 0 * y, "zero wherever it is wrong"),
    ],
)
def test_a_logic_fault_gets_a_pattern_and_no_cause(case, fault, pattern):
    dump = dump_of(*case, changed(fault))
    assert not dump.matches
    assert pattern in dump.explanation


def test_a_thorough_search_invents_nothing_either():
    folder = write_dump(dump_of(*unary("Relu", 2**-20), changed(lambda y: 0 * y)))
    result = cli("explain", folder)
    assert result.exit_code == 1
    assert "No change of one or two settings" in result.stdout
    assert "fault in logic" in result.stdout


def test_a_search_that_ran_out_of_time_does_not_claim_a_logic_fault():
    found = explain_dump(dump_of(*subnormal_matmul(), FLUSHING), 0)
    assert not found.complete
    assert "logic" not in found.sentence


def test_a_crash_has_nothing_to_explain():
    def crash(outputs, graph):
        raise Crash("died")

    result = cli("explain", mismatch(*matmul(), Device(tamper=crash), "reference:nnpi").dump)
    assert result.exit_code == 2
    assert "since the backend crashed" in result.stderr


@pytest.mark.parametrize(
    ("device", "against", "change"),
    [
        ("mi250,format=bf16", "h100,format=bf16", "profile=mi250,format=bf16"),
        ("blackhole,fidelity=1", "blackhole", "fidelity=1"),
    ],
)
def test_another_matrix_unit_is_found(device, against, change):
    a = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
    feeds = {"a": np.c_[a, -a[:, ::-1], a * 1e-6], "b": np.r_[a.T, a.T[::-1], a.T]}
    failure = mismatch(single_node("MatMul", feeds), feeds, f"emulator:{device}", f"reference:{against}")
    assert change in str(failure)


def test_every_change_has_words():
    for name in KNOBS:
        for change in _values_of(name):
            assert "{" not in in_words((change,))
    assert in_words((Change("product_subnormals", "flush"),)) == "subnormal products are flushed"


@pytest.mark.parametrize("operator", names_with(Trait.COMPUTES))
def test_a_knob_that_is_skipped_for_an_operator_cannot_affect_it(operator):
    base = load_profile("fp16")
    skipped = {name: list(_values_of(name)) for name in KNOBS if not reaches(name, {operator})}
    # All at once, each at a value other than its default.
    knobs = {name: [each for each in changes if each.usual][-1].value for name, changes in skipped.items()}
    knobs |= {name: 2 for name in ("block", "split", "lanes") if name in knobs}
    for index in (0, 10, 20):
        case = case_at(operator, 0, index, regime="ordinary")
        if {node.op for node in case.graph.nodes} == {operator}:
            first, second = (
                Reference(each).compile(case.graph)(case.feeds) for each in (base, base.with_knobs(**knobs))
            )
            assert fakelowp.compare(first, second).ok


def test_wrong_gradients_are_not_called_explained():
    graph, feeds = matmul()
    device = Device()
    device.gradients = lambda graph, feeds, output_gradients: feeds
    finding = examine(graph, feeds, device, "reference:nnpi", "exact", {"y": normal(3, 5)})
    with pytest.raises(fakelowp.Error, match="gradients are not explained"):
        explain_dump(make_dump(finding), 1)
