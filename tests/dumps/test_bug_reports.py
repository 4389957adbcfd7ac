import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import fakelowp
from fakelowp.backends import load_backend
from fakelowp.checking import examine, make_dump
from fakelowp.dumps import write_dump
from fakelowp.graph.model import single_node
from fakelowp.strategies import case_at
from tests.checking.cases import FLUSHING, chain, matmul, mismatch, normal

WITHOUT_FAKELOWP = (
    "import runpy, sys; sys.modules['fakelowp'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
)


def reproduced(folder):
    command = [sys.executable, "-c", WITHOUT_FAKELOWP, folder / "reproduce.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert not done.stderr.count("Traceback"), done.stderr
    return done.returncode, done.stdout.splitlines()[-1].partition(":")[0]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("onnxruntime", np.float32),
        ("onnxruntime,format=fp16", np.float32),
        ("torch", ml_dtypes.bfloat16),
        ("tvm", np.float32),
        ("iree", np.float32),
    ],
)
def test_a_dump_reproduces_without_fakelowp(backend, dtype):
    pytest.importorskip(backend.partition(",")[0])
    finding = examine(*chain(dtype), f"{backend},isolate=false", "reference:fp16,rounding=up", "exact")
    assert finding.failed
    folder = write_dump(make_dump(finding, explain=False))
    assert reproduced(folder) == (1, "Reproduced")
    if backend == "onnxruntime":
        np.savez(folder / "actual.npz", y=finding.actual["y"] + 1)
        assert reproduced(folder)[0] == 0


def test_the_calls_of_a_crash_are_found_without_running_them():
    graph, feeds = chain()
    torch, arrays = load_backend("torch,isolate=false"), feeds | graph.constants
    assert torch.calls_for(graph, arrays, pretend=True) == torch.calls_for(graph, arrays, pretend=False)


@pytest.mark.parametrize("operator", ["Conv", "LayerNormalization", "Slice", "MaxPool"])
def test_torch_compile_runs_what_eager_mode_does(operator):
    case = case_at(operator, 0, 0, dtype="fp32")
    assert fakelowp.check(
        case.graph, case.feeds, "torch,compile=eager,isolate=false", "torch,isolate=false", "exact"
    ).ok


def test_torch_compile_is_not_skipped():
    import torch

    @torch._dynamo.register_backend
    def negating(module, examples):
        return lambda *inputs: [-each for each in module(*inputs)]

    assert "15 of 15 elements" in str(mismatch(*matmul(), "torch,compile=negating,isolate=false"))
    with pytest.raises(fakelowp.Error, match="did you mean 'inductor'"):
        load_backend("torch,compile=indutcor,isolate=false")


def test_a_failure_leads_with_its_inputs_got_and_expected():
    lines = str(mismatch(*chain(), FLUSHING, "reference:nnpi")).splitlines()
    first = lines.index("Case: s = Mul(r, tiny)")
    assert first < 4
    assert [line.split(":")[0].split("[")[0].strip() for line in lines[first + 1 : first + 5]] == [
        "r",
        "tiny (constant)",
        "got s",
        "expected s",
    ]


def test_the_element_that_it_leads_with_is_one_that_fails():
    feeds = dict.fromkeys("ab", np.float16([60000, *[1] * 19]))
    got = np.float16([np.inf, *[2] * 18, 3])  # the overflow is right
    lines = str(mismatch(single_node("Add", feeds), feeds, actual={"y": got}))
    assert "got y[19] = 3, in float16[20]" in lines


def test_an_explanation_that_says_nothing_is_left_out():
    assert "Explanation" not in str(mismatch(*matmul(), actual=normal(3, 5)))
