"""The recipes that probing TVM needs give the same bits on both engines, and are not `stepwise` again."""

import pytest

from fakelowp.backends import load_backend
from fakelowp.comparison import compare
from fakelowp.strategies import case_at


def outputs(backend, case):
    return load_backend(backend).compile(case.graph)(case.feeds)


@pytest.mark.parametrize(
    ("operator", "base", "recipe"),
    [
        ("BatchNormalization", "fp16", "batch_norm=textbook"),
        ("BatchNormalization", "bf16,rounding=up,steps=narrow", "batch_norm=textbook"),
        ("LayerNormalization", "fp16-acc32", "layer_norm=stashed"),
        ("LayerNorm", "fp16,overflow=saturate", "layer_norm=stashed"),
    ],
)
def test_the_engines_agree(operator, base, recipe):
    changed = 0
    for index in range(20):
        case = case_at(operator, 0, index)
        expected = outputs(f"reference:{base},{recipe}", case)
        assert compare(outputs(f"emulator:{base},{recipe}", case), expected).ok, case
        changed += not compare(outputs(f"reference:{base}", case), expected).ok
    assert changed
