import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import fakelowp


def normal(*shape, dtype=torch.float16, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def long_sum():
    """2048 under `fp16`, whose accumulator stops there, and 3000 in torch."""
    return torch.ones(3000, dtype=torch.float16).sum().item()


@pytest.mark.parametrize("profile", ["fp16", "fp16-acc32", "h100", "v100", "nnpi"])
def test_a_product_has_the_bits_of_matmul(profile):
    a, b = normal(5, 300), normal(300, 7, seed=1)
    want = fakelowp.matmul(a.numpy(), b.numpy(), profile=profile).astype(np.float16)
    with fakelowp.emulate(profile) as device:
        got = [a @ b, torch.mm(a.T.contiguous().T, b), (a[None] @ b[None])[0], nn.functional.linear(a, b.T)]
    for each in got:
        np.testing.assert_array_equal(each.numpy(), want)
    assert device.emulated == {"aten.mm": 3, "aten.bmm": 1}
    assert not device.not_emulated


def test_tensors_keep_their_types_unless_all_are_cast():
    ones = torch.ones(3000)
    with fakelowp.emulate("fp16"):
        assert (ones.half().sum().item(), ones.half().float().sum().item()) == (2048, 3000)
        assert ones.bfloat16().sum().item() == 256
        assert (ones.double() / 3)[0].item() == 1 / 3
    with fakelowp.emulate("fp16,cast=all"):
        total = ones.sum()
    assert (total.item(), total.dtype) == (2048, torch.float32)


def test_autocast_narrows_the_products_alone():
    a, b = normal(4, 500, dtype=torch.float32), normal(500, 4, dtype=torch.float32, seed=1)
    with fakelowp.emulate("fp16"), torch.autocast("cpu", torch.float16):
        product, total = a @ b, torch.ones(3000).sum()
    np.testing.assert_array_equal(product.numpy(), fakelowp.matmul(a.numpy(), b.numpy(), profile="fp16"))
    assert total.item() == 3000


def test_views_writes_and_promotion_are_as_in_torch():
    def program():
        x = torch.arange(24.0).reshape(4, 6).half()
        x[1:, ::2].mul_(2)
        x.T[0] += 1
        out = torch.empty(0, dtype=torch.float32)
        torch.add(x, torch.arange(6), out=out)
        image = x.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
        return x, out, x.T * 2, x + torch.tensor(1.0, dtype=torch.float64), x + out, image.relu(), x[:0].exp()

    with fakelowp.emulate("fp16"):
        got = program()
    for ours, theirs in zip(got, program(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def test_a_scalar_is_not_rounded_to_the_tensors_type():
    x = torch.tensor([1e-3], dtype=torch.float16)
    with fakelowp.emulate("fp16"):
        got = x * 1e6
    assert got == x * 1e6 < torch.inf


def test_torchs_own_errors_come_through():
    with fakelowp.emulate("fp16"):
        long_sum()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            normal(2, 3) @ normal(4, 2)
        with pytest.raises(RuntimeError, match="same dtype"):
            normal(2, 3) @ normal(3, 2, dtype=torch.float32)
        with pytest.raises(RuntimeError, match="must match the size"):
            normal(2, 3) + normal(4, 2)


def test_random_draws_are_torchs():
    def draws():
        torch.manual_seed(1)
        return nn.functional.dropout(torch.ones(50).half()), torch.randn(5), torch.rand(3).half()

    with fakelowp.emulate("fp16"):
        got = draws()
    assert all(map(torch.equal, got, draws()))


CHANGES = {
    "in place": lambda w: w.detach().mul_(2),
    "one element": lambda w: w.detach()[3].__setitem__(5, 9.0),
    "through data": lambda w: w.data[3, 5:6].add_(9),
    "new data": lambda w: setattr(w, "data", w.data * 3),
    "out": lambda w: torch.neg(w.data, out=w.data),
    "foreach": lambda w: torch._foreach_add_([w.data[3]], 1.0),
    "through numpy": lambda w: w.detach().numpy()[3].__setitem__(5, 9.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_packed_weight_follows_its_tensor(change):
    layer, x = nn.Linear(64, 32, bias=False).half(), normal(2, 64)
    with fakelowp.emulate("h100"):
        before = [layer(x) for _ in range(4)][-1]
        CHANGES[change](layer.weight)
        after = layer(x)
        assert not torch.equal(before, after)
        assert torch.equal(after, x @ layer.weight.detach().clone().T)


def test_stochastic_rounding_draws_afresh_and_repeats_under_a_seed():
    def twice(profile):
        with fakelowp.emulate(profile):
            return [torch.ones(200).half() + 2**-12 for _ in range(2)]

    first, again = twice("fp16,rounding=stochastic"), twice("fp16,rounding=stochastic")
    assert not torch.equal(*first)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first[0], twice("fp16,rounding=stochastic,seed=1")[0])
    assert 25 < (first[0] > 1).sum() < 75


def test_what_cannot_be_emulated_is_refused_by_name_or_counted():
    x = normal(3, 3, dtype=torch.float32)
    with pytest.raises(fakelowp.Unsupported, match="linalg_svd"), fakelowp.emulate("fp16"):
        torch.linalg.svdvals(x)
    with fakelowp.emulate("fp16", fallback="torch") as device:
        got = torch.linalg.svdvals(x)
        long_sum()
    torch.testing.assert_close(got, torch.linalg.svdvals(x))
    assert device.not_emulated == {"aten._linalg_svd": 1}
    with pytest.raises(fakelowp.Error, match="fallback"):
        fakelowp.emulate("fp16", fallback="onnxruntime")


def test_a_block_without_narrow_arithmetic_warns():
    with pytest.warns(UserWarning, match="no narrow arithmetic"), fakelowp.emulate("h100"):
        nn.Linear(3, 3)(torch.ones(3))


def test_torch_is_as_it_was_after_an_exception():
    with pytest.raises(KeyError), fakelowp.emulate("fp16"):
        raise KeyError
    assert long_sum() == 3000
    assert not _get_current_dispatch_mode_stack()
    assert not torch.overrides._get_current_function_mode_stack()


def test_the_inner_block_rules():
    with fakelowp.emulate("fp16") as outer:
        with fakelowp.emulate("fp16-acc32") as inner:
            assert long_sum() == 3000
        assert long_sum() == 2048
    assert outer.emulated == inner.emulated == {"aten.sum": 1}


def test_each_thread_has_its_own_device():
    sums, inside = {}, threading.Barrier(3)

    def work(profile):
        with fakelowp.emulate(profile):
            inside.wait()
            sums[profile] = long_sum()
            inside.wait()

    threads = [threading.Thread(target=work, args=[name]) for name in ("fp16", "fp16-acc32")]
    for thread in threads:
        thread.start()
    inside.wait()
    sums["torch"] = long_sum()
    inside.wait()
    for thread in threads:
        thread.join()
    assert sums == {"fp16": 2048, "fp16-acc32": 3000, "torch": 3000}


def test_compiled_code_is_emulated_and_stays_compiled_afterwards():
    function = torch.compile(lambda x: x.sum(), backend=lambda *_: lambda x: [x.new_full((), 7)])
    ones = torch.ones(3000, dtype=torch.float16)
    for _ in range(2):
        with fakelowp.emulate("fp16"):
            assert function(ones) == 2048
        assert function(ones) == 7


def test_attention_scales_its_scores_and_not_its_operands():
    q, k, v = (normal(1, 2, 9, 8, seed=seed) * 5 for seed in range(3))
    attend = nn.functional.scaled_dot_product_attention
    with fakelowp.emulate("h100"):
        got = attend(q, k, v)
    assert (got - attend(q.double(), k.double(), v.double())).abs().max() < 0.01
    for profile in ("h100", "fp16", "nnpi"):
        fakelowp.check(attend, (q, k, v), f"emulator:{profile}", f"reference:{profile}")


def test_a_module_can_be_exported_inside_a_block():
    model, x = torch.nn.Linear(4, 4).half(), torch.randn(3, 4).half()
    with fakelowp.emulate("fp16") as device:
        assert torch.export.export(model, (x,)).module()(x).equal(model(x))
    assert device.emulated["aten.addmm"] == 2


def test_a_call_that_gives_lists_of_floats_is_not_left_to_torch_in_silence():
    options = {"weight_decay": 0, "momentum": 0, "lr": 1, "dampening": 0}
    switches = {"nesterov": False, "maximize": False, "is_first_step": False}
    with fakelowp.emulate("fp32"), pytest.raises(fakelowp.Unsupported, match="_fused_sgd"):
        torch.ops.aten._fused_sgd([torch.ones(2)], [torch.ones(2)], [], **options, **switches)


def test_writing_forms_whose_arguments_differ_from_the_plain_ones():
    x = torch.tensor([0.5, 2.0])
    with fakelowp.emulate("fp32"):
        ours = x.clone().polygamma_(1), torch.softmax(x, 0, torch.float64, out=torch.empty(2).double())
    torch.testing.assert_close(ours, (x.polygamma(1), x.softmax(0, torch.float64)))
