from dataclasses import replace

import numpy as np
import pytest

import fakelowp
from fakelowp.checking import Verdict, baseline_for, choose_criterion, draw_feeds, examine
from fakelowp.dumps import read_dump
from fakelowp.errors import CompileFailure, Crash, Hang
from fakelowp.graph import Graph, TensorType
from fakelowp.graph.model import single_node
from tests.checking.cases import FLUSHING, Device, chain, matmul, mismatch, stalling_sum, subnormal_matmul


def test_run_gives_outputs_and_says_who_ran_each_node():
    graph, feeds = matmul()
    outputs = fakelowp.run(graph.to_onnx(), feeds, "exact")
    np.testing.assert_allclose(outputs["y"], feeds["a"].astype(float) @ feeds["b"].astype(float), rtol=1e-12)
    assert outputs.placement == {"y": "exact"}


def test_a_pass_writes_nothing(dump_dir):
    result = fakelowp.check(*chain())
    assert result.ok
    assert set(result.placement.values()) == {"emulator:nnpi"}
    assert result.against.name == "reference:nnpi"
    assert not list(dump_dir.glob("*"))


def test_a_mismatch_has_the_report_the_explanation_and_the_dump(dump_dir):
    error = mismatch(*subnormal_matmul(), FLUSHING, "reference:nnpi")
    assert isinstance(error, AssertionError)
    assert list(dump_dir.iterdir()) == [error.dump]
    for part in ("fp16 ULP", "matches exactly if subnormals are flushed", f"fakelowp replay {error.dump}"):
        assert part in str(error)


def test_a_dump_that_cannot_be_written_does_not_hide_the_mismatch(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("FAKELOWP_DUMP_DIR", str(tmp_path / "file" / "dumps"))
    error = mismatch(*subnormal_matmul(), FLUSHING, "reference:nnpi")
    assert error.dump is None
    assert "elements differ" in str(error)
    assert "There is no dump: cannot write" in str(error)


@pytest.mark.parametrize(
    ("backend", "against", "criterion"),
    [
        ("emulator:h100", "reference:h100", "exact"),
        ("reference:glow", "emulator:glow", "exact"),
        (Device(), "exact", "bound+noise"),
    ],
)
def test_defaults(backend, against, criterion):
    assert baseline_for(backend).name == against
    assert str(choose_criterion(None, backend, against)) == criterion


def test_exact_is_refused_between_different_random_streams():
    with pytest.raises(fakelowp.Error, match="different random numbers"):
        fakelowp.check(*matmul(), "emulator:nnpi,rounding=stochastic")
    assert fakelowp.check(*matmul(), *["emulator:nnpi,rounding=stochastic"] * 2).ok
    mismatch(*matmul(), "emulator:nnpi,rounding=stochastic", "reference:nnpi")


def test_unsupported_operators_are_listed_together_before_any_work():
    device = Device(lacks=("Relu", "Mul"))
    for function in (fakelowp.run, fakelowp.check):
        with pytest.raises(fakelowp.Unsupported, match=r"Mul \('shrink' and 1 more\), Relu .*--fallback"):
            function(*chain(), device)
    assert not device.compiled


def test_a_fallback_runs_the_rest_and_is_named():
    result = fakelowp.check(
        *chain(), Device(lacks=("Relu",)), "reference:nnpi", "exact", fallback="reference:fp32"
    )
    assert result.placement["rectify"] == "reference:fp32"
    assert result.placement["project"] == "device"
    assert "4 on device" in result.report()


def test_a_backend_that_ran_nothing_is_an_error():
    with pytest.raises(fakelowp.Error, match="device ran no node"):
        fakelowp.check(*matmul(), Device(lacks=("MatMul",)), fallback="reference:nnpi")
    x = np.ones(2, np.float32)
    with pytest.raises(fakelowp.Error, match="nothing to check"):
        fakelowp.check(Graph((), {"x": TensorType.of(x)}, ("x",)), {"x": x})


def test_bad_input_is_not_blamed_on_the_device():
    feeds = {"x": np.ones(3, np.float32), "i": np.int64([7])}
    with pytest.raises(fakelowp.Error, match="Gather"):
        fakelowp.check(single_node("Gather", feeds), feeds, Device())


def raising(error):
    def tamper(outputs, graph):
        raise error

    return tamper


@pytest.mark.parametrize(
    ("tamper", "verdict", "text"),
    [
        (raising(Crash("died", "signal 11")), "crashed", "signal 11"),
        (raising(Hang("no answer", "spinning")), "hung", "spinning"),
        (raising(CompileFailure("refused", "pass 7")), "failed to compile", "pass 7"),
        (raising(ZeroDivisionError("oops")), "failed to run", "ZeroDivisionError: oops"),
        (raising(SystemExit(0)), "failed to run", "SystemExit: 0"),
        (lambda outputs, graph: {"z": outputs["y"]}, "failed to run", "no output 'y'"),
        (lambda outputs, graph: [1], "failed to run", "not a dict"),
    ],
)
def test_a_backend_that_fails_is_a_finding_with_a_dump(tamper, verdict, text):
    error = mismatch(*matmul(), Device(tamper=tamper), "reference:nnpi")
    dump = read_dump(error.dump)
    assert (dump.verdict, dump.actual, list(dump.expected)) == (verdict, None, ["y"])
    assert text in str(error)
    assert text in dump.stderr + dump.summary


def test_a_failure_of_the_other_side_is_laid_at_its_door():
    finding = examine(*matmul(), "reference:nnpi", Device(tamper=raising(Crash("died"))))
    assert finding.headline == "Crashed (device): died"


def test_a_device_cannot_spoil_the_inputs():
    class Scribbler(Device):
        def compile(self, graph):
            return lambda feeds: {"y": np.maximum(feeds["x"], 0, out=feeds["x"])}

    feeds = {"x": np.float16([-1, 2])}
    assert fakelowp.check(single_node("Relu", feeds), feeds, Scribbler(), "reference:fp16", "exact").ok
    assert feeds["x"][0] == -1


def test_a_device_that_gives_the_wrong_dtype_fails():
    widening = Device("reference:fp16", lambda outputs, graph: {"y": outputs["y"].astype(np.float32)})
    assert (
        "dtype is float32" in examine(*matmul(dtype=np.float16), widening, "reference:fp16", "exact").headline
    )


@pytest.mark.parametrize(
    ("criterion", "verdict"),
    [("exact", "pass"), ("ulp:0", "pass"), ("allclose:1e-3,0", "pass"), ("allclose:1e-6,0", "wrong answer")],
)
def test_every_criterion_works_against_exact(criterion, verdict):
    feeds = matmul(3, 3, 3, dtype=np.float16)[1]
    assert examine(single_node("Mul", feeds), feeds, "emulator:fp16", "exact", criterion).verdict == verdict


def test_the_bound_allows_what_the_claimed_accumulator_allows():
    feeds = {"a": np.float16([[2048, 1, -2048]]), "b": np.ones((3, 1), np.float16)}
    graph, device = single_node("MatMul", feeds), Device("reference:fp16")
    assert fakelowp.run(graph, feeds, device)["y"] == 0
    assert not examine(graph, feeds, device, "exact", "bound:fp16").failed
    finding = examine(graph, feeds, device, "exact")
    assert finding.verdict is Verdict.WRONG_ANSWER
    assert "outside the bound" in finding.report()
    assert "allowed" in finding.report()


def test_a_nan_fails_the_bound():
    nan = Device("reference:fp16-acc32", lambda outputs, graph: {"y": outputs["y"] * np.float16("nan")})
    assert examine(*matmul(dtype=np.float16), nan, "exact").verdict is Verdict.WRONG_ANSWER


def test_of_two_real_backends_both_are_held_to_the_bound():
    good, bad = Device("reference:fp16-acc32"), Device("reference:fp16")
    bad.name = "sloppy"
    case = matmul(k=300, dtype=np.float16)
    assert examine(*case, good, good).ok
    for pair in ((good, bad), (bad, good)):
        assert examine(*case, *pair).headline.startswith("Wrong answer (sloppy against device")


def test_a_bound_that_is_too_wide_is_not_a_pass(dump_dir):
    case = stalling_sum()
    finding = examine(*case, "emulator:fp16", "exact", "bound:fp16")
    assert (finding.verdict, finding.ok, finding.failed) == (Verdict.INCONCLUSIVE, False, False)
    with pytest.raises(fakelowp.Error, match="Inconclusive"):
        fakelowp.check(*case, "emulator:fp16", "exact", "bound:fp16")
    assert not list(dump_dir.glob("*"))


def test_a_narrow_profile_on_a_wide_graph_is_told_which_bound_to_use():
    assert "bound+noise:nnpi" in examine(*matmul(), "emulator:nnpi", "exact").report()
    assert examine(*matmul(), "emulator:nnpi", "exact", "bound:nnpi").ok


def test_drawn_inputs_follow_the_seed_and_share_symbolic_sizes():
    graph = replace(
        matmul()[0],
        inputs={"a": TensorType(np.dtype("f2"), ("batch", "k")), "b": TensorType(np.dtype("f2"), ("k", 3))},
    )
    feeds = draw_feeds(graph, 1)
    assert (feeds["a"].shape, feeds["b"].shape, feeds["a"].dtype) == ((1, 4), (4, 3), np.float16)
    assert fakelowp.compare(feeds, draw_feeds(graph, 1)).ok
    assert not fakelowp.compare(feeds, draw_feeds(graph, 2)).ok


@pytest.mark.parametrize(("against", "criterion"), [("exact", "bound"), ("reference:fp32", "exact")])
def test_a_result_narrower_than_declared_is_wrong(against, criterion):
    def halved(outputs, graph):
        return {name: array.astype(np.float16) for name, array in outputs.items()}

    finding = examine(*matmul(), Device("reference:fp32", halved), against, criterion)
    assert finding.verdict is Verdict.WRONG_ANSWER
    assert "float16, but the graph declares float32" in finding.headline


def test_the_bound_judges_what_faces_exact_on_either_side():
    case, sloppy = matmul(k=200, dtype=np.float16), "reference:fp16"
    assert examine(*case, sloppy, "exact").failed
    assert examine(*case, "exact", sloppy).failed
    assert examine(*case, "exact", "reference:fp16-acc32").ok
