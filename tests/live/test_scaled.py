"""Scaled formats in live programs, and torch._scaled_mm."""

import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

import fakelowp
from tests.bits import assert_same_bits
from tests.shared_material import ROOT

FP8 = torch.float8_e4m3fn


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rounded(x, format):
    return torch.from_numpy(fakelowp.round(x, format))


@pytest.mark.parametrize(
    "profile", ["b200,activations=nvfp4,weights=nvfp4", "h100,activations=e4m3@row,weights=e4m3@row"]
)
def test_a_linear_layer_has_the_bits_of_matmul(profile):
    layer, x = nn.Linear(200, 24, bias=False).bfloat16(), normal(2, 5, 200).bfloat16()
    with fakelowp.emulate(profile):
        y = layer(x)
    expected = fakelowp.round(fakelowp.matmul(x, layer.weight.T, profile=f"{profile},format=bf16"), "bf16")
    assert_same_bits(y.detach().float(), expected)


def test_modules_are_exempt_by_pattern():
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32)))
    x, profile = normal(4, 32), "fp32,weights=int4@32"
    with fakelowp.emulate(f"{profile},exempt=1"):
        live = model(x).detach()
    graph = next(iter(fakelowp.run(model, x, f"emulator:{profile},exempt=1").values()))
    with pytest.warns(match="exempt=head"), fakelowp.emulate(f"{profile},exempt=head"):
        assert not torch.equal(model(x), live)
    model[0].weight.data = rounded(model[0].weight, "int4@32")
    torch.testing.assert_close(live, model(x))
    assert_same_bits(live, graph)


@pytest.mark.parametrize(
    "product",
    [
        functional.linear,
        lambda x, w: functional.linear(x, w, torch.zeros(64)),
        lambda x, w: functional.linear(x.T.contiguous().T, w),
        lambda x, w: (w @ x.T).T,
        lambda x, w: checkpoint(functional.linear, x, w, use_reentrant=False),
        lambda x, w: checkpoint(functional.linear, x, w, use_reentrant=True),
    ],
)
def test_gradients_pass_straight_through_the_quantiser(product):
    x, w, dy = (
        normal(64, 64).requires_grad_(),
        nn.Parameter(normal(64, 65)[:, :64].clone()),
        normal(64, 66)[:, :64],
    )
    with fakelowp.emulate("b200,activations=mxfp8,weights=mxfp4"):
        product(x, w).backward(dy)
    torch.testing.assert_close(x.grad, dy @ rounded(w, "mxfp4"), atol=1e-4, rtol=0)
    torch.testing.assert_close(w.grad, dy.T @ rounded(x, "mxfp8"), atol=1e-4, rtol=0)


def fp8(x, rows, size):
    """Codes, and a scale for each tile."""
    scale = x.abs().unflatten(0, (-1, rows)).unflatten(2, (-1, size)).amax((1, 3)) / 448
    return (x / scale.repeat_interleave(rows, 0).repeat_interleave(size, 1)).to(FP8), scale


@pytest.mark.parametrize(
    ("left", "right"), [((128, 256), (128, 256)), ((1, 256), (1, 256)), ((1, 128), (128, 128))]
)
def test_scaled_mm_multiplies_fp8_as_the_scaled_formats_do(left, right):
    x, w = normal(128, 256), normal(128, 257)[:, 1:]
    (a, scale_a), (b, scale_b) = fp8(x, *left), fp8(w, *right)
    with fakelowp.emulate("h100"):
        y = torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.float32)
    profile = "h100,activations=e4m3@{}x{},weights=e4m3@{}x{}".format(*left, *right)
    assert_same_bits(y, fakelowp.matmul(x, w.T, profile=profile))


def test_scaled_mm_takes_torchaos_block_scaled_operands():
    x, w = normal(130, 160), normal(48, 160)
    (scale_a, a), (scale_b, b) = (to_mx(each, FP8, 32) for each in (x, w))
    arguments = (a, b.T, to_blocked(scale_a), to_blocked(scale_b))
    with fakelowp.emulate("b200"):
        y = torch._scaled_mm(*arguments, out_dtype=torch.float32)
    assert_same_bits(y, fakelowp.matmul(x, w.T, profile="b200,format=mxfp8"))
    with fakelowp.emulate("fp32"):
        torch.testing.assert_close(
            torch._scaled_mm(*arguments, out_dtype=torch.float32), y, atol=1e-4, rtol=0
        )
    with pytest.raises(fakelowp.Unsupported, match="h100 has no unit for mxfp8"), fakelowp.emulate("h100"):
        torch._scaled_mm(*arguments, out_dtype=torch.float32)

    operands, scales = [], []
    for each in (x, w):
        scale, codes = nvfp4_quantize(each, 16, whole := each.abs().max() / 2688)
        operands.append(codes.view(torch.float4_e2m1fn_x2))
        recipes = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
        scales += [[to_blocked(scale), whole], recipes]
    swizzles = [functional.SwizzleType.SWIZZLE_32_4_4] * 2
    with fakelowp.emulate("b200"):
        y = functional.scaled_mm(operands[0], operands[1].T, *scales, *swizzles, output_dtype=torch.float32)
    assert_same_bits(y, fakelowp.matmul(x, w.T, profile="b200,format=nvfp4"))


def test_a_recorded_scaled_mm_runs_on_both_engines():
    a, b, one = normal(16, 512).to(FP8), normal(24, 512).to(FP8), torch.ones(())

    def product(a, b):
        return torch._scaled_mm(a, b.T, one * 0.3, one, out_dtype=torch.bfloat16)

    with fakelowp.emulate("ada,split_k=2"):
        live = product(a, b).float().numpy()
    for engine in ("emulator", "reference"):
        profile = f"{engine}:ada,activations=e4m3,weights=e4m3,promotion=128,split_k=2"
        (y,) = fakelowp.run(product, [a, b], profile).values()
        assert_same_bits(np.float32(y), live)


@pytest.mark.parametrize(
    "profile",
    ["b200,activations=nvfp4,weights=nvfp4", "wormhole,fidelity=1", "mi300,format=bf16", "rdna3,format=bf16"],
)
def test_assert_close_takes_a_unit_or_a_scaled_format_as_its_claim(profile):
    x, w = normal(24, 512).bfloat16(), normal(512, 32).bfloat16()
    y = torch.from_numpy(fakelowp.matmul(x, w, profile=profile))
    fakelowp.assert_close(y, torch.matmul, x, w, profile=profile)
    y[3] *= 1.3
    with pytest.raises(fakelowp.Mismatch):
        fakelowp.assert_close(y, torch.matmul, x, w, profile=profile)


def test_assert_close_can_claim_fp8_in_and_bf16_out():
    a, b, one = normal(24, 1024).to(FP8), normal(32, 1024).to(FP8), torch.ones(())

    def product(a, b):
        return torch._scaled_mm(a, b.T, one * 0.3, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    with fakelowp.emulate("h100"):
        y = product(a, b)
    fakelowp.assert_close(y, product, a, b, profile="h100")
    with pytest.raises(fakelowp.Mismatch):
        fakelowp.assert_close(y * 1.02, product, a, b, profile="h100")


def test_the_perplexity_example_quantises_as_torchao_does():
    example = runpy.run_path(str(ROOT / "examples" / "perplexity.py"))
    w = normal(48, 192).bfloat16().float()
    for _, format, theirs in example["RUNS"][1:]:
        assert torch.equal(rounded(w, format), theirs(w))
