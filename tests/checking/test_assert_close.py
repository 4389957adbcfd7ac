import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

import fakelowp
from fakelowp.strategies import tensors
from tests.checking.cases import chain, cli, matmul, mismatch, normal
from tests.comparison.noise.kernels import flash, split_k, verdict

f16, f32 = np.float16, np.float32
A, B = (torch.from_numpy(normal(*shape, dtype=f16)) for shape in ((16, 512), (512, 24)))


@pytest.fixture(autouse=True)
def short_search_for_an_explanation(monkeypatch):
    monkeypatch.setattr("fakelowp.checking.explanation.QUICK_SECONDS", 0.5)
    monkeypatch.setattr("fakelowp.checking.explanation._MOST_TRIALS", 20)


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", [lambda y: y, OnlyDlpack, lambda y: lambda a, b: y])
def test_a_result_may_come_from_anywhere(form, dtype):
    a, b = A.to(dtype), B.to(dtype)
    assert fakelowp.assert_close(form(split_k(a, b, 4)), torch.matmul, a, b).ok


def test_a_faulty_function_is_dumped_explained_and_replayed():
    def kernel(a, b):
        return fakelowp.matmul(a, b, profile="fp16,fma=true").astype(f16)

    graph, feeds = matmul(4, 200, 4, dtype=f16)
    with pytest.raises(fakelowp.Mismatch) as caught:
        fakelowp.assert_close(kernel, graph.to_onnx(), *feeds.values())
    text = str(caught.value)
    assert "function kernel" in text and "times what rounding" in text and "accumulator=fp16" in text
    replayed = cli("replay", caught.value.dump)
    assert replayed.exit_code == 1 and "did not run" in replayed.output


@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_a_wide_reference_claims_nothing(wide):
    q, k, v = (torch.from_numpy(normal(1, 1, 128, 48, dtype=f16, seed=seed)) for seed in range(3))

    def reference(*inputs):
        return F.scaled_dot_product_attention(*(each.to(wide) for each in inputs))

    assert verdict(flash(q, k, v), reference, q, k, v) == "pass"
    assert verdict(flash(q, k, v, scale=1.01), reference, q, k, v) == "wrong"


def test_a_scalar_need_not_be_rounded():
    assert verdict(A * 0.1 + 1e-3, lambda x: x * 0.1 + 1e-3, A) == "pass"
    assert verdict((A.float() * 0.3337).half(), lambda x: x * 0.3337, A) == "pass"


def test_a_reference_that_widens_its_squares_excuses_no_overflow():
    def norm(x, dtype=torch.float32):
        return (x * torch.rsqrt(x.to(dtype).pow(2).mean(-1, keepdim=True))).to(x.dtype)

    assert [verdict(norm(A * 300, dtype), norm, A * 300) for dtype in (torch.float32, torch.half)] == [
        "pass",
        "wrong",
    ]


def test_a_module_with_several_results_and_a_kernel_that_works_in_place():
    class Pair(torch.nn.Module):
        def forward(self, x):
            return x.relu(), x.sum(-1)

    def kernel(x):
        total = x.sum(-1)
        return x.relu_(), total

    assert fakelowp.assert_close(kernel, Pair(), A.clone()).ok
    with pytest.raises(fakelowp.Error, match="gave 1 results, where the reference has 2"):
        fakelowp.assert_close(A, Pair(), A)


def test_one_format_in_and_another_out():
    a, b = (each.to(torch.float8_e4m3fn) for each in (A.abs(), B.abs()))

    def reference(a, b):
        return a.float() @ b.float()

    sums = torch.from_numpy(fakelowp.matmul(a.float().numpy(), b.float().numpy(), profile="h100,format=e4m3"))
    assert verdict(sums.bfloat16(), reference, a, b, profile="h100") == "pass"
    assert verdict(sums.bfloat16(), reference, a, b) == "wrong"  # the core's sums are shorter than fp32's
    assert verdict(reference(a, b).bfloat16(), reference, a, b) == "pass"
    assert verdict(sums.to(torch.float8_e4m3fn).bfloat16(), reference, a, b, profile="h100") != "pass"
    assert verdict(reference(A, B), reference, A, B) == "pass"
    assert verdict(reference(A, B).half().float(), reference, A, B) == "wrong"


def test_it_works_under_hypothesis(dump_dir):
    graph, feeds = matmul(2, 8, 3, dtype=f16)

    @settings(max_examples=10, database=None, derandomize=True)
    @given(tensors((2, 8), dtype=f16, regime="ordinary"))
    def check(a):
        fakelowp.assert_close(f16(f32(a[:, 1:]) @ f32(feeds["b"][1:])), graph, a, feeds["b"])

    with pytest.raises(fakelowp.Mismatch):
        check()
    assert len([*dump_dir.iterdir()]) == 1


def test_a_function_is_never_asked_for_part_of_a_graph():
    graph, feeds = chain()
    shapes = set()

    def device(x):
        shapes.add(x.shape)
        return 2 * fakelowp.run(graph, x, "emulator:fp32")["y"]

    assert "2 times what it should be" in str(mismatch(graph, feeds, device))
    assert shapes == {feeds["x"].shape}
    assert fakelowp.check(graph, feeds, lambda x: device(x) / 2).ok
    assert fakelowp.check(torch.nn.ReLU(), A, lambda x: x.clamp(min=0)).ok


def test_two_arrays_are_refused():
    with pytest.raises(fakelowp.Error, match=r"fakelowp\.compare"):
        fakelowp.assert_close(A, A)


def test_tensors_that_cannot_come_to_the_cpu_are_refused_by_name():
    x, absent = torch.ones(4, 4), torch.ones(4, 4, device="meta")
    for reference, inputs, words in (
        (torch.matmul, (absent, x), "an input cannot be copied"),
        (torch.nn.Linear(4, 4, device="meta"), (x,), "the module cannot be copied"),
        (lambda x: x @ absent, (x,), "cannot be recorded"),
    ):
        with pytest.raises(fakelowp.Error, match=words):
            fakelowp.assert_close(x, reference, *inputs)


def test_a_norm_may_round_its_statistics_but_not_lose_them():
    def reference(x):
        return torch.nn.functional.layer_norm(x, (512,))

    def stepwise(x, one_pass=False):
        mean = x.mean(-1, keepdim=True)
        var = (x * x).mean(-1, keepdim=True) - mean * mean if one_pass else ((x - mean) ** 2).mean(-1, True)
        return (x - mean) / (var + 1e-5).sqrt()

    x = (torch.randn(16, 512, generator=torch.Generator().manual_seed(0)) + 8).half()
    assert fakelowp.assert_close(stepwise(x), reference, x).ok
    for result, values in ((stepwise(x, one_pass=True), x), (stepwise(x * 300), x * 300)):
        with pytest.raises(fakelowp.Mismatch):
            fakelowp.assert_close(result, reference, values)
