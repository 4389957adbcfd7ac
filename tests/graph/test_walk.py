"""What both engines share, and so what no sweep can check."""

import numpy as np
import pytest

import fakelowp
from tests.frontends.onnx_builders import parse

BOTH = pytest.mark.parametrize("engine", ["reference", "emulator"])


@BOTH
@pytest.mark.parametrize("profile", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "body", ["k = Abs(c)  s = Shape(x)  y = Reshape(k, s)", "y = CastLike(c, x)", "y = Identity(x)"]
)
def test_writing_to_an_output_changes_no_later_run(engine, profile, body):
    model = parse(f"(float[2] x) => (float[2] y) <float[2] c = {{1, 2}}> {{ {body} }}", opset=14)
    feeds = {"x": np.float32([1, 2])}
    for _ in range(3):
        y = fakelowp.run(model, feeds, f"{engine}:{profile}")["y"]
        assert y.tolist() == [1, 2]
        y[:] = 9


@BOTH
def test_indices_that_are_floats_are_not_rounded(engine):
    model = parse(
        "(float[1] x) => (y) <float depth = {3001}, float[2] v = {0, 0.1}> { y = OneHot(x, depth, v) }"
    )
    y = fakelowp.run(model, np.float32([2049]), f"{engine}:fp16")["y"]
    assert (y.shape, y.argmax(), y.max()) == ((1, 3001), 2049, np.float16(0.1))


@BOTH
def test_the_statistics_of_a_half_layer_norm_have_their_declared_type(engine):
    model = parse("(float16[1,2] x, float16[2] s) => (y, m, i) { y, m, i = LayerNormalization(x, s) }")
    outputs = fakelowp.run(model, (np.float16([[1, 2]]), np.float16([1, 1])), f"{engine}:fp16")
    assert [each.dtype.name for each in outputs.values()] == ["float16", "float32", "float32"]
