"""What the goldens and ONNX's node tests leave open."""

import numpy as np
import pytest

import fakelowp
from fakelowp.records import Trait, names_with, record_of
from fakelowp.reference import sums
from fakelowp.reference.unit import FORMULAS
from tests.bits import assert_same_bits
from tests.reference.running import run

ones = np.ones


def test_every_operator_is_there():
    assert set(FORMULAS) == {
        name for name in names_with(Trait.COMPUTES | Trait.PREPARES) if not record_of(name).body
    }


def test_strict_half_breaks_as_reported():
    def strict(*arguments, **attributes):
        return run("reference:fp16", *arguments, **attributes)

    assert not strict("LayerNormalization", [300, -300, 100, -100], [1] * 4).any()
    assert np.isnan(strict("LayerNormalization", [3, 3, 3, 3], [1] * 4, epsilon=1e-12)).all()
    assert_same_bits(strict("RMSNormalization", [np.inf, 1, 1, 1], [1] * 4), np.float32([np.nan, 0, 0, 0]))
    assert strict("ReduceSum", ones(3000)) == 2048
    assert strict("GlobalAveragePool", ones((1, 1, 64, 64))) == 0.5
    assert strict("Softmax", np.zeros(4096)).sum() == 2


@pytest.mark.parametrize(("bias", "expected"), [("first", 2050), ("last", 2050), ("after_rounding", 2048)])
def test_a_wide_sum_meets_its_bias(bias, expected):
    assert run(f"reference:fp16-acc32,bias={bias}", "Gemm", [[2048, 1]], [[1], [1]], [1]) == expected


@pytest.mark.parametrize(("bias", "expected"), [("first", 2048), ("last", 2050)])
def test_a_narrow_sum_meets_its_bias(bias, expected):
    assert run(f"reference:fp16,bias={bias}", "Gemm", [[1, 1]], [[1], [1]], [2048]) == expected


@pytest.mark.parametrize(("order", "expected"), [("channels_first", 1), ("channels_last", 0)])
def test_the_order_of_a_convolution(order, expected):
    x = [[[2048, -2048], [1, 0]]]
    assert run(f"reference:fp16,conv_order={order}", "Conv", x, ones((1, 2, 2), np.float32)) == expected


@pytest.mark.parametrize("engine", ["reference", "emulator"])
def test_skipped_padding_ignores_its_weight_except_on_a_matrix_unit(engine):
    operands = [[[2]]], [[[np.inf, 3]]]
    assert np.isnan(run(f"{engine}:fp16", "Conv", *operands, pads=(1, 0)))
    assert run(f"{engine}:fp16,padding=skip", "Conv", *operands, pads=(1, 0)) == 6
    assert np.isnan(run(f"{engine}:h100,padding=skip", "Conv", *operands, pads=(1, 0)))


def test_maxima_order_zeros_and_keep_nan():
    x = [[[0, -0.0, -0.0, 0, -0.0, -0.0, np.nan, 1]]]
    window = {"kernel_shape": (2,), "strides": (2,)}
    assert_same_bits(run("reference:fp16", "MaxPool", x, **window), np.float32([[[0, 0, -0.0, np.nan]]]))
    assert_same_bits(run("reference:glow", "MaxPool", x, **window), np.float32([[[-0.0, 0, -0.0, 1]]]))


def test_glow_clips_results_but_not_accumulators():
    backend = "reference:glow,overflow=saturate"
    assert run(backend, "Sum", [60000], [60000], [-60000]) == 65504
    assert run("reference:nnpi", "Sum", [60000], [60000], [-60000]) == 5504


def test_cutting_a_product_into_tiles_changes_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, 1, 5, 9)), rng.normal(size=(2, 9, 7))
    whole = run("reference:fp16", "MatMul", a, b)
    monkeypatch.setattr(sums, "_TERMS_AT_ONCE", 40)
    assert_same_bits(run("reference:fp16", "MatMul", a, b), whole)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("Ba,aA", [(2, 3), (3, 4)]),
        ("iij->j", [(3, 3, 2)]),
        ("iii", [(3, 3, 3)]),
        ("...ij,...jk->...ki", [(5, 1, 2, 3), (4, 3, 2)]),
        ("ij,jk,kl,j->il", [(2, 3), (3, 4), (4, 2), (3,)]),
        ("i,j", [(2,), (3,)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
        ("ab,cd->c", [(2, 3), (4, 5)]),
        (",i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 4)]),
    ],
)
def test_einsum_follows_numpy(equation, shapes):
    rng = np.random.default_rng(0)
    operands = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    got = run("reference:fp32", "Einsum", *operands, equation=equation)
    np.testing.assert_array_equal(got, np.einsum(equation, *operands), strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_transposed_convolution_scatters_its_input(seed):
    rng = np.random.default_rng(seed)
    group, stride, dilation, taps = map(int, rng.integers(1, 4, 4))
    before, after, extra = map(int, rng.integers(0, 3, 3))
    x, w = rng.normal(size=(2, group, 2, 6)), rng.normal(size=(group, 2, 3, taps))
    full = np.zeros((2, group, 3, 5 * stride + (taps - 1) * dilation + 1 + extra))
    for place, tap in np.ndindex(6, taps):
        full[..., place * stride + tap * dilation] += np.einsum("ngc,gcf->ngf", x[..., place], w[..., tap])
    attributes = {
        "strides": (stride,),
        "dilations": (dilation,),
        "pads": (before, after),
        "output_padding": (extra,),
    }
    got = run(
        "exact", "ConvTranspose", x.reshape(2, -1, 6), w.reshape(-1, 3, taps), group=group, **attributes
    )
    np.testing.assert_allclose(got, full[..., before : full.shape[-1] - after].reshape(2, 3 * group, -1))


TABLE = ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Add", [ones(2), ones(3)], {}, r"\[2\] and \[3\] do not broadcast"),
        ("MatMul", [ones((2, 3)), ones((4, 2))], {}, "3 is not 4"),
        ("Gemm", [ones((2, 3)), ones((3, 2)), ones(3)], {}, "bias|broadcast"),
        ("Conv", [ones((1, 3, 4)), ones((2, 2, 1))], {}, "do not suit"),
        ("Conv", [ones((1, 2, 4)), ones((2, 2, 1)), ones(3)], {}, r"bias must have shape \[2\]"),
        ("ConvTranspose", [ones((1, 1, 1)), ones((1, 1, 1))], {"pads": (1, 1)}, "leave nothing"),
        ("Einsum", [ones((2, 3)), ones((4, 2))], {"equation": "ij,jk"}, "sizes 3 and 4"),
        ("Einsum", [ones(2)], {"equation": "i->j"}, "no operand has"),
        ("Softmax", [ones(2)], {"axis": 1}, "axis 1 does not exist"),
        ("ReduceSum", [ones(2), np.array([0, -1])], {}, "one axis twice"),
        ("BatchNormalization", [ones((1, 2)), *[ones(3)] * 4], {}, "2 channels"),
        ("GroupNormalization", [ones((1, 3)), ones(3), ones(3)], {"num_groups": 2}, "2 groups"),
        ("Resize", [ones(2), ones(0), np.array([1e12])], {}, "the limit is"),
        ("MatMul", [ones((2**17, 1)), ones((1, 2**17))], {}, "the limit is"),
        ("MaxPool", [ones((1, 1, 1))], {"kernel_shape": (2**20,), "pads": (2**20,) * 2}, "the limit is"),
        ("Resize", [ones(2), ones(0), np.array([2.0])], {"mode": "lineal"}, "did you mean 'linear'"),
        ("Attention", [ones((1, 2, 4))] * 3, {}, "q_num_heads"),
        ("SparseLengthsReduce", [TABLE, np.array([3]), np.array([1])], {}, "index 3 is out of range"),
        ("SparseLengthsReduce", [TABLE, np.array([-1]), np.array([1])], {}, "index -1 is out of range"),
        ("SparseLengthsReduce", [TABLE, np.array([0, 1]), np.array([1])], {}, "add up to 1"),
        ("SparseLengthsReduce", [TABLE, np.array([0]), np.array([-1, 1, 1])], {}, "between 0 and"),
        ("SparseLengthsReduce", [TABLE, np.array([0]), np.array([1])], {"bits": 8}, "uint8 matrix"),
        ("RowwiseQuantize", [ones((1, 3))], {"bits": 4}, "whole bytes"),
    ],
)
def test_bad_input_is_named(op, inputs, attributes, message):
    with pytest.raises(fakelowp.Error, match=message):
        run("reference:nnpi", op, *inputs, **attributes)
