import gc
import math

import pytest
import torch
from torch import nn

import fakelowp
from tests.live import test_training


class Norm(nn.Module):
    def forward(self, x):
        return x * x.pow(2).mean(-1, keepdim=True).rsqrt()


def test_an_event_has_its_module_and_line_and_is_counted_across_steps():
    model = nn.Sequential(nn.Identity(), nn.Sequential(Norm()))
    with fakelowp.emulate("h100", watch=True) as device:
        for size in (1.0, 300.0, 400.0):
            model(torch.tensor([size, 1.0]).half())
    (found,) = device.findings
    assert (found.event, found.op, found.module, found.count) == ("overflow", "Pow", "1.0", 2)
    assert found.source == f"{__file__}:{Norm.forward.__code__.co_firstlineno + 1}"
    assert not found.backward
    assert "past fp16's" in str(found)


@pytest.mark.parametrize(
    ("event", "program"),
    [
        ("stall", lambda: torch.ones(3000).half().sum()),
        ("overflow", lambda: torch.tensor([1e5]).half()),
        ("overflow", lambda: torch.ones(1).half() * 1e5),
        ("underflow", lambda: torch.full((4,), 1e-4).half().square()),
        ("nan", lambda: torch.zeros(1).half() / 0),
    ],
)
def test_scans_events_are_seen(event, program):
    with fakelowp.emulate("fp16", watch=True) as device:
        program()
    assert [each.event for each in device.findings] == [event]


def test_findings_need_watch():
    with pytest.raises(fakelowp.Error, match="watch=True"):
        fakelowp.emulate("fp16").findings  # noqa: B018


def backward(build, factor, watch=True):
    torch.manual_seed(0)
    (model, x), labels = build(), torch.randint(5, (16,))
    with fakelowp.emulate("h100", watch=watch) as device:
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(x), labels)
        (loss * factor).backward()
    return device, torch.cat([each.grad.flatten() for each in model.parameters()]) / factor


@pytest.mark.parametrize("build", [test_training.cnn, test_training.transformer])
@pytest.mark.parametrize(("event", "factor"), [("underflow", 2.0**-30), ("overflow", 2.0**25)])
def test_both_ends_of_the_range_of_loss_scales_work(build, event, factor):
    first = backward(build, factor)[0].findings[0]
    assert (first.event, first.backward) == (event, True)
    assert first.source.startswith(__file__)
    assert f"2**{math.log2(first.loss_scales[0]):.0f} to" in str(first)
    want = backward(build, 256, watch=False)[1]
    for scale in first.loss_scales:
        device, got = backward(build, factor * scale)
        assert (got - want).norm() < 0.005 * want.norm()
        assert not [str(each) for each in device.findings if each.backward]
    assert not backward(build, factor * first.loss_scales[1] * 8, watch=False)[1].isfinite().all()


def test_a_backward_event_names_the_module_of_its_forward():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False)).half()
    nn.init.constant_(model[1].weight, 1e-5)
    with fakelowp.emulate("h100", watch=True) as device:
        model(torch.ones(2, 4).half()).backward(torch.full((2, 4), 1e-4).half())
    assert [(each.event, each.module) for each in device.findings if each.backward] == [("underflow", "1")]


def test_memory_does_not_grow_with_the_steps():
    layer, x = nn.Linear(4, 4).half(), torch.ones(2, 4).half()

    def held_after(steps):
        for _ in range(steps):
            (layer(x).float().sum() * 1e-9).backward()
        gc.collect()
        return len(gc.get_objects())

    with fakelowp.emulate("h100", watch=True) as device:
        early, late = held_after(10), held_after(60)
    assert device.findings[0].count == 70
    assert late - early < 30
