from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch

from fakelowp.checking import examine
from fakelowp.checking.closeness import examine_closeness
from fakelowp.frontends import load_model
from fakelowp.profiles import builtin_names
from fakelowp.strategies import case_at
from tests.checking.cases import matmul, normal
from tests.checking.test_false_passes import Answering, model, verdict_on
from tests.comparison.noise.kernels import FAMILIES, unfused_attention, verdict
from tests.comparison.noise.right_devices import findings
from tests.reference.running import one_node

f16, f32 = np.float16, np.float32
PRODUCT, ATTENTION, NORM = "product of 4,096 terms", "attention over 1,024 keys", "layer norm of 4,096"


@cache
def inputs_of(title, dtype):
    return FAMILIES[title].inputs(dtype)


@pytest.mark.parametrize(
    ("title", "dtype", "kernel", "words"),
    [
        (PRODUCT, torch.float16, "a tensor core", ""),
        (PRODUCT, torch.float16, "4 splits joined in half", "overall the error is"),
        (PRODUCT, torch.bfloat16, "truncated", "overall the error leans toward zero"),
        (PRODUCT, torch.bfloat16, "one tile skips 8 terms", "at [32:48, 64:80] the error is"),
        (PRODUCT, torch.float16, "one small row 3% off", "at [9, :] the error is"),
        (ATTENTION, torch.bfloat16, "flash", ""),
        (ATTENTION, torch.float16, "one tile 10% off", "at [0, 1, 16:32, 0:16]"),
        (NORM, torch.float16, "one pass", ""),
        (NORM, torch.bfloat16, "truncated", "toward zero"),
    ],
)
def test_a_fault_is_measured_and_placed(title, dtype, kernel, words):
    family, inputs = FAMILIES[title], inputs_of(title, dtype)
    got = (family.right | family.faulty)[kernel](*inputs)
    finding = examine_closeness(got, family.reference, inputs, None, "noise")
    assert finding.verdict == ("wrong answer" if words else "pass")
    assert words in finding.headline


def test_right_devices_raise_no_alarm():
    found = [*islice(findings(seed=1), 200)]
    assert [example for example, finding in found if finding.failed] == []
    assert sum(finding.ok for _, finding in found) > 130


@pytest.mark.parametrize(
    "profile", [*builtin_names(), "h100,activations=e4m3,weights=e4m3", "fp16,rounding=up"]
)
def test_every_profile_is_within_its_own_noise_and_a_lost_quarter_is_not(profile):
    graph, feeds = matmul(24, 256, 24, dtype=f16)
    right = examine(graph, feeds, f"emulator:{profile}", "exact", f"noise:{profile}")
    assert not right.failed
    short = f16(f32(feeds["a"][:, 64:]) @ f32(feeds["b"][64:]))
    assert not examine(graph, feeds, Answering(short), "exact", f"noise:{profile}").ok


def test_either_criterion_decides_what_the_other_cannot():
    a, b = normal(16, 2000, dtype=f16), normal(2000, 16, dtype=f16)
    short = f16(f32(a[:, 20:]) @ f32(b[20:]))
    verdicts = [
        verdict_on(short, "MatMul", a, b, criterion=f"{kind}:fp16") for kind in ("bound", "bound+noise")
    ]
    assert verdicts == ["inconclusive", "wrong answer"]
    x = f16([[3, 1, 2]])
    verdicts = [verdict_on(np.int64([[2]]), "ArgMax", x, axis=1, criterion=kind) for kind in ("noise", None)]
    assert verdicts == ["inconclusive", "wrong answer"]


def test_it_abstains_where_the_claim_overflows():
    norm = model("(float16[4,64] x) => (float16[4,64] y) { a = Mul(x, x) b = Sqrt(a) y = Div(x, b) }")
    graph, feeds = load_model(norm, f16(600 + normal(4, 64)))
    assert examine(graph, feeds, "emulator:fp16-acc32", "exact", "noise").verdict == "inconclusive"


def test_a_nan_is_wrong_and_the_verdict_repeats():
    graph, feeds = matmul(8, 300, 8, dtype=f16)
    y = f16(f32(feeds["a"]) @ f32(feeds["b"]))
    reports = {examine(graph, feeds, Answering(y * f16(1.01)), "exact", "noise").report() for _ in range(2)}
    assert len(reports) == 1 and reports.pop().startswith("Wrong answer")
    y[2, 3] = np.nan
    assert "not finite" in examine(graph, feeds, Answering(y), "exact", "noise").headline


def test_an_overflow_that_a_kernel_avoids_excuses_nothing():
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    x = torch.from_numpy(f16(300 * normal(8, 512)))
    verdicts = [verdict((norm(x.float()) * factor).half(), norm, x) for factor in (1, 1.01)]
    assert verdicts == ["pass", "wrong"]


def test_tf32_fails_a_claim_of_fp32_on_terms_of_one_sign():
    a, b = np.abs(normal(32, 1500)), np.abs(normal(1500, 32))
    verdicts = [verdict(f32(x) @ f32(y), torch.matmul, a, b) for x, y in ((a, b), (f16(a), f16(b)))]
    assert verdicts == ["pass", "wrong"]


def test_a_few_very_noisy_elements_leave_a_pass():
    q, k, v = inputs_of(ATTENTION, torch.bfloat16)
    assert verdict(unfused_attention(q * 8, k, v), FAMILIES[ATTENTION].reference, q * 8, k, v) == "pass"


def test_a_library_s_small_absolute_error_is_no_bias():
    x = f16(np.linspace(4e-4, 6e-4, 256))
    graph, feeds = one_node("Erf", x)
    biased = f16(torch.from_numpy(x).double().erf().numpy() + 2.5e-7)
    assert examine(graph, feeds, Answering(biased), "exact", "noise").ok


def test_a_rounding_that_an_overflow_hid_from_the_plain_run_is_still_allowed():
    case = case_at("LayerNormalization", 102, 11215, format="bf16", dtype="bf16")
    assert not examine(case.graph, case.feeds, "reference:bf16", "exact", "noise").failed
