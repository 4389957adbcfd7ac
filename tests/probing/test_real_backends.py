"""What the probe finds for real compilers."""

import pytest

from fakelowp.probing import investigate
from tests.backends.real import real_backend
from tests.probing import resnet


def test_the_emulator_equals_tvm_on_operators_and_on_resnet18():
    tvm = real_backend("tvm")
    report = investigate(tvm, operators=(*resnet.OPERATORS, "LayerNormalization", "Softmax", "Tanh"))
    for operator in ("MatMul", "Conv", "BatchNormalization", "LayerNormalization", "Softmax", "Tanh"):
        assert report.trials[operator].status == "exact", (operator, report.trials[operator].notes)
    assert report.knobs() == {"format": "fp16", "fma": False}
    assert report.knobs("BatchNormalization") == {"steps": "narrow", "batch_norm": "textbook"}
    assert report.knobs("LayerNormalization") == {"accumulator": "fp32", "layer_norm": "stashed"}
    assert "Gemm with alpha" in report.missed  # TVM scales an operand, not the sum
    assert resnet.differing_logits(tvm, report.profile, side=64) == 0


@pytest.mark.parametrize("name", ["onnxruntime", "torch"])
def test_others_accumulate_half_products_in_fp32(name):
    report = investigate(real_backend(name), operators=("MatMul", "Add", "Sigmoid"))
    assert report.knobs() == {"format": "fp16", "accumulator": "fp32"}
    assert report.trials["Add"].status == "exact"
    assert report.trials["MatMul"].matched > 0.95 * report.trials["MatMul"].results
