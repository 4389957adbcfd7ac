"""A fault in the emulator's geometry is the emulator's alone, so the default sweep sees it."""

import numpy as np
import pytest

from fakelowp.operators.attention import geometry as attention
from fakelowp.operators.products import geometry as products
from fakelowp.operators.resize import geometry as resize
from fakelowp.operators.windows import geometry as windows
from tests.backends.real import sweep


def unflipped(right):
    return lambda w, group: right(np.flip(w, tuple(range(2, w.ndim))), group)


def a_key_too_many(right):
    return lambda *arrays, past, **options: right(*arrays, past=past + 1, **options)


def result_reversed(right):
    def parse(equation, shapes):
        terms, output, sizes = right(equation, shapes)
        return terms, output[::-1], sizes

    return parse


def off_by_half_a_pixel(right):
    return lambda *arguments: right(*arguments) + 0.5


@pytest.mark.parametrize(
    ("op", "module", "name", "fault"),
    [
        ("ConvTranspose", windows, "flipped", unflipped),
        ("Attention", attention, "masks", a_key_too_many),
        ("Einsum", products, "parse", result_reversed),
        ("Resize", resize, "_sources", off_by_half_a_pixel),
    ],
)
def test_a_planted_fault_is_caught(op, module, name, fault, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 0)
    assert sweep(f"{op} --seed 0")[0] == 0
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    status, result = sweep(f"{op} --seed 0")
    assert (status, set(result["verdicts"])) == (1, {"pass", "wrong answer"})
