import math

import numpy as np
import pytest

import fakelowp
from fakelowp.scanning.metrics import Metric
from tests.scanning.cases import CASES, causes, model_of

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("metric", "got", "true", "loss"),
    [
        ("top1", [[1, 2], [4, 3]], [[1, 5], [3, 4]], 0.5),
        ("top1", [[1, 2]], [[3, 3]], 0),
        ("top1", [[NAN, 0]], [[1, 0]], INF),
        ("top1", [[1, -INF], [0, 0]], [[1, -1e9], [NAN, 0]], 0),
        ("kl", [[0, 0]], [[0, math.log(3)]], 0.25 * math.log(0.5) + 0.75 * math.log(1.5)),
        ("kl", [[0.5, 0.5]], [[0.25, 0.75]], 0.25 * math.log(0.5) + 0.75 * math.log(1.5)),
        ("kl", [[7, 8, -INF]], [[2, 3, -INF]], 0),
        ("kl", [[1, 1]], [[0.5, 0.5]], 1 - math.log(2)),
        ("kl", [[INF, 0]], [[2, 3]], INF),
        ("cosine", [[2, 0], [1, 1]], [[1, 0], [0, 1]], 1 - 0.5**0.5),
        ("cosine", [[0, 0]], [[1, 0]], 1),
        ("cosine", [[0, 0]], [[0, 0]], 0),
        ("cosine", [[INF, 0]], [[1, 0]], INF),
    ],
)
@np.errstate(all="ignore")
def test_the_built_in_metrics(metric, got, true, loss):
    assert Metric.load(metric)(np.float32(got), np.float32(true)) == pytest.approx(loss, abs=1e-6)


# The sum stalls, which scales every logit alike.
SCALED = model_of("<float[3] w = {0.001, 0.002, 0.009}> { total = ReduceSum(x)  y = Mul(total, w) }")


def same_order(got, true):
    return (got.argsort() != true.argsort()).any()


@pytest.mark.parametrize("metric", ["top1", "kl", "cosine", same_order])
def test_the_metric_decides_what_is_harm(metric):
    x = np.ones(2200)
    assert causes(fakelowp.scan(SCALED, x)) == [("total", "stall")]
    result = fakelowp.scan(SCALED, x, metric=metric)
    assert not result.harmful and f" in {getattr(metric, '__name__', metric)} " in result.headline
    assert result.notes == ["The outputs' relative error is 6.88%."]
    assert fakelowp.fix(SCALED, x, metric=metric).nodes == []
    assert causes(fakelowp.scan(CASES["square"].model, [100, -300, 300, 0], metric=metric)) == [
        ("y", "overflow")
    ]
    assert fakelowp.fix(CASES["square"].model, [100, -300, 300, 0], metric=metric).error < 1e-3


def test_an_output_without_rows_does_not_pass_for_that():
    result = fakelowp.scan(CASES["stall"].model, np.ones(3000), metric="top1")
    assert causes(result) == [("y", "stall")] and "needs rows of floats" in str(result)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("cosin", "did you mean 'cosine'"),
        (lambda got, true: got - true, "must give one number"),
        (lambda got, true: np.mean(got.argmax() == true.argmax()), "a metric is a loss"),
    ],
)
def test_bad_metrics(metric, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.scan(SCALED, [1], metric=metric)
