"""No operator lets a grossly broken device pass, at small sizes or at large ones."""

from functools import lru_cache

import numpy as np
import pytest

from fakelowp.backends import load_backend
from fakelowp.comparison.bound import judge, judgement
from fakelowp.strategies import case_at
from fakelowp.strategies.catalogue import DEFAULT
from tests.reference.running import one_node

DEVICE = load_backend("emulator:fp16-acc32")


def with_one_ruined_row(y):
    rows = y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1).copy()
    rows[len(rows) // 2] = 0
    return rows.reshape(y.shape)


FAULTS = {
    "zeros": np.zeros_like,
    "NaN": lambda y: y * np.nan if y.dtype.kind == "f" else y,
    "negated": np.negative,
    "twice": lambda y: y + y,
    "one ruined row": with_one_ruined_row,
}


@pytest.fixture
def broken_passes(monkeypatch):
    """Gives the faults that pass a case, and how many were tried. A fault that changes little is not."""
    enclose = judgement.enclose

    @np.errstate(all="ignore")
    def passing(graph, feeds, claim=None):
        # The intervals do not depend on the answer, so the faults share them.
        once = lru_cache(lambda claimed: enclose(graph, feeds, {}, claimed))
        monkeypatch.setattr(judgement, "enclose", lambda graph, feeds, observed, claimed: once(claimed))
        name = graph.outputs[0]
        right = DEVICE.compile(graph)(feeds)[name]
        assert judge(graph, feeds, {name: right}, claim)[name].ok.all()
        answers = {fault: np.asarray(spoil(right), right.dtype) for fault, spoil in FAULTS.items()}
        judged = {
            fault: judge(graph, feeds, {name: answer}, claim)[name]
            for fault, answer in answers.items()
            if not np.allclose(answer.astype("f8"), right.astype("f8"), 0.1, 2**-22, equal_nan=True)
        }
        return [fault for fault, each in judged.items() if each.ok.all() and each.meaningful], len(judged)

    return passing


@pytest.mark.parametrize("op", DEFAULT)
def test_no_broken_device_passes(op, broken_passes):
    tried = 0
    for regime in ("ordinary", "one_sign"):
        cases = [case_at(op, 5, index, dtype="fp16", regime=regime) for index in range(12)]
        answers = {case: DEVICE.compile(case.graph)(case.feeds)[case.graph.outputs[0]] for case in cases}
        sizes = {answer.size: case for case, answer in answers.items() if answer.any()}
        case = sizes[max(sizes) if regime == "one_sign" else min(sizes)]
        # The int8 operators and tables have no half input to take the claim from.
        claim = None if answers[case].dtype == np.float16 else "fp16-acc32"
        passed, count = broken_passes(case.graph, case.feeds, claim)
        assert not passed, case
        tried += count
    assert tried


LONG = 70000  # more ones than fp16 can count


@pytest.mark.parametrize("claim", [None, "fp16"])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        *((op, [(2, LONG)]) for op in ("Softmax", "LogSoftmax", "ReduceMean", "ReduceL2", "ReduceLogSumExp")),
        *((op, [(2, LONG), (LONG,)]) for op in ("LayerNormalization", "RMSNormalization")),
        ("InstanceNormalization", [(1, 2, LONG), (2,), (2,)]),
        ("GlobalAveragePool", [(1, 2, 256, 256)]),
        ("MatMul", [(8, 4096), (4096, 8)]),
        ("Conv", [(1, 512, 4, 4), (4, 512, 3, 3)]),
        ("Attention", [(1, 1, 4, 64), (1, 1, 1024, 64), (1, 1, 1024, 64)]),
    ],
)
def test_no_broken_device_passes_at_real_sizes(op, shapes, claim, broken_passes):
    random = np.random.default_rng(0)
    passed, count = broken_passes(
        *one_node(op, *(np.float16(random.normal(size=each)) for each in shapes)), claim
    )
    assert (passed, count) == ([], len(FAULTS))
