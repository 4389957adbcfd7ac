"""Findings inside the operators that are made of others, and noise."""

import numpy as np
import pytest

import fakelowp
from tests.frontends.onnx_builders import parse
from tests.scanning.cases import causes, model_of, normal, with_constants


def test_box_areas_overflow():
    model = with_constants(
        parse(
            "(float[1,2,4] b, float[1,1,2] s) => (int64[K,3] y) { y = NonMaxSuppression(b, s, most, iou) }"
        ),
        most=[10],
        iou=np.float32([0.5]),
    )
    feeds = {"b": [[[0, 0, 400, 400], [4, 4, 404, 404]]], "s": [[[0.9, 0.8]]]}
    (finding,) = fakelowp.scan(model, feeds).harmful
    assert (finding.event, finding.magnitude) == ("overflow", 160_000)
    assert len(fakelowp.run(fakelowp.fix(model, feeds).model, feeds, "emulator:fp16")["y"]) == 1


def test_the_square_inside_a_fused_norm():
    body = "{ y = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(x, x, g) }"
    model = with_constants(model_of(body, "float16[1,1,4] x", "float16[1,1,4] y"), g=np.ones(4, np.float16))
    model.opset_import.add(domain="com.microsoft", version=1)
    (finding,) = fakelowp.scan(model, x := [[[150, -150, 50, -50]]]).harmful
    assert (finding.step, finding.event, finding.magnitude) == ("square", "overflow", 90_000)
    assert not fakelowp.scan(fakelowp.fix(model, x).model, x).harmful


@pytest.mark.parametrize("profile", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "draw",
    [
        "n = RandomNormalLike(x)",
        "n = RandomUniform<shape = [64]>()",
        """trips = Constant<value_int = 3>()  n = Loop(trips, "", x) <body = b (int64 i, bool c, float[64] h)
        => (bool go, float[64] next) { go = Identity(c)  r = RandomNormalLike(h)  next = Add(h, r) }>""",
    ],
)
def test_noise_is_the_same_in_both_runs(draw, profile):
    model = model_of(f"{{ {draw}  y = Add(x, n) }}", "float[64] x", "float[64] y")
    result = fakelowp.scan(model, normal(64), profile)
    assert not causes(result) and result.error <= (profile == "fp16") * 2e-3
    assert fakelowp.fix(model, normal(64)).error < 2e-3
