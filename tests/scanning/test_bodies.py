"""Findings inside the operators that are made of others, and noise."""

import numpy as np
import onnx
import pytest

import fakelowp
from tests.frontends.onnx_builders import onnx_runtime, parse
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


def test_an_overflow_that_hides_harmful_rounding_is_not_called_a_nan():
    model = model_of("{ l = LRN<size = 3>(x)  y = Softmax(l) }", "float[1,1,2] x", "float[1,1,2] y")
    result = fakelowp.scan(model, np.float32([[[280, 280.12]]]), tolerance=1e-4)
    assert dict(causes(result))["l"] == "rounding"


def test_fix_writes_onnx_runtimes_rms_norm_as_valid_onnx():
    text = "{ y = SimplifiedLayerNormalization<epsilon = 1e-6, stash_type = 1>(x, g) }"
    model, x = with_constants(model_of(text, "float[1,8] x", "float[1,8] y"), g=normal(8)), 500 * normal(1, 8)
    fixed = fakelowp.fix(model, x)
    assert fixed.nodes == fixed.changes["rewritten_nodes"] == ["y"]
    onnx.checker.check_model(fixed.model, full_check=True)
    np.testing.assert_allclose(*(onnx_runtime(each, {"x": x})["y"] for each in (fixed.model, model)), 1e-5)
