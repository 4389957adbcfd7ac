import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import fakelowp
from fakelowp.frontends import load_model, torch_module
from fakelowp.frontends.feeds import as_array
from tests.live import test_training

X = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def no_export(monkeypatch):
    def fail(*arguments):
        raise arguments[-1]

    monkeypatch.setattr(torch_module, "_export", fail)


def holds_for_other_values(function):
    graph, feeds = load_model(function, X)
    other = X.flip(2) * 2 + 1
    got = fakelowp.run(graph, dict.fromkeys(feeds, other), "emulator:fp32")["output"]
    np.testing.assert_allclose(got, function(other.clone()).numpy(), 1e-5, 1e-6, strict=True)


def viewed(x, choices):
    axis, other = choices.randrange(x.ndim), choices.randrange(x.ndim)
    start = choices.randrange(x.shape[axis])
    return choices.choice(
        [
            lambda: x.transpose(axis, other),
            lambda: x[(*[slice(None)] * axis, slice(start, None, choices.randint(1, 3)))],
            lambda: x.select(axis, start)[None],
            lambda: x.reshape(-1, x.shape[axis]),
            lambda: x.unsqueeze(axis),
            lambda: x.diagonal(0, axis, other) if axis != other else x,
        ]
    )()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_views_and_writes_to_them_mean_what_they_do_in_torch(seed):
    def function(x):
        choices, base = random.Random(seed), x * 2
        view, before = base, base.permute(2, 0, 1)
        for _ in range(4):
            view = viewed(view, choices)
        view.mul_(3)
        windows = view.unfold(-1, (view.shape[-1] + 1) // 2, 1)
        return torch.cat([before.flatten(), view.expand(2, *view.shape).flatten(), windows.flatten()])

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch_module, "_export")
        holds_for_other_values(function)


def assigned(x):
    y = torch.empty(2, 4, 6)
    y[0], y[1, :2], y[1, 2:] = x[1], 5, x[0, :2].exp()
    y[:, [0, 2], [1, 3]] = x[:, 0, :2]
    return y.masked_fill_(x > 1, 0)


FUNCTIONS = {
    "assignments": assigned,
    "a built-in": torch.tanh,
    "indices from data": lambda x: x[torch.arange(2)[:, None], :, x[:, :3].argmax(-1)],
    "adjacent indices": lambda x: x[:, [[0], [3]], [1, 2, 5]],
    "top k": lambda x: x.gather(2, (-x).topk(2).indices) + x.max(1, keepdim=True).values[..., :2],
    "logic": lambda x: torch.where((x > 0).any(1, keepdim=True) & ~(x < 1) | (x != x), x, -1.0),
    "integers": lambda x: (x > 0).long().cumsum(1) * 2 - 1,
    "pads": lambda x: functional.pad(functional.pad(x, (1, 2, 0, 1), value=3.0), (2, 1), "reflect"),
    "a negative pad": lambda x: functional.pad(x, (-1, 2)),
    "moves": lambda x: torch.stack([x.roll(1, 2), x.flip(1), x.tril(), x[:1].repeat(2, 1, 1)]),
    "pools": lambda x: functional.max_pool2d(x, 2) + functional.adaptive_avg_pool2d(x, (2, 3)),
    "uneven pools": lambda x: functional.adaptive_avg_pool2d(x, (3, 4)),
    "instance norm": functional.instance_norm,
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_recorded(name, no_export):
    holds_for_other_values(FUNCTIONS[name])


def test_a_shape_that_depends_on_the_data_is_left_to_the_exporter():
    holds_for_other_values(lambda x: x[x > 0].exp())


def test_floats_that_leave_torch_are_not_built_in():
    with pytest.raises(fakelowp.Unsupported, match=r"test_recording.py:\d+ takes floats out of torch"):
        fakelowp.run(lambda x: torch.tensor(np.frombuffer(x.numpy().tobytes())), X)


def test_a_branch_is_recorded_again_for_other_values(no_export):
    run = fakelowp.compile(lambda x, mask: x if mask.all() else -x, "emulator:fp32")
    for mask, sign in (([1, 1], 1), ([1, 0], -1), ([1, 1], 1)):
        assert run((torch.ones(1), torch.tensor(mask)))["output"] == sign
    with pytest.warns(UserWarning, match="what followed in fp32"):
        fakelowp.run(lambda x: x if x.exp().sum() > 0 else -x, X)


def test_arguments_and_results_may_be_nested_in_any_object(no_export):
    class State:
        def __init__(self, past):
            self.past, self.owner = [past], self

    def step(inputs, state):
        state.past.append(state.past[0] + inputs["x"][1])
        return {"state": state, "nothing": None, "count": 2}

    state = State(X)
    _, feeds = load_model(step, ({"x": (X, -X)}, state))
    got = fakelowp.run(step, ({"x": (X, -X)}, state), "emulator:fp32")
    assert [*feeds] == ["inputs.x.0", "inputs.x.1", "state.past.0"]
    assert [*got] == ["state.past.0", "state.past.1", "count"]
    assert not got["state.past.1"].any()
    assert len(state.past) == 1


def test_nodes_have_the_exporters_names(monkeypatch):
    class Net(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return (y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() + y @ y.mT @ y).softmax(-1).sum(1)

    layers = [
        nn.Conv1d(4, 4, 1),
        nn.BatchNorm1d(4),
        nn.ReLU(True),
        nn.Linear(6, 6),
        nn.GELU(),
        nn.Linear(6, 6),
    ]
    net = Net(*layers, nn.LayerNorm(6), nn.SiLU()).eval()
    recorded = load_model(net, X)[0]
    monkeypatch.delattr(torch_module.Recorder, "run")
    exported = load_model(net, X)[0]
    ours, theirs = ({(n.name, n.module) for n in g.nodes if n.op not in n.name} for g in (recorded, exported))
    assert len(ours) > 15
    assert ours == theirs
    assert {name for name in exported.constants if "." in name} <= set(recorded.constants)


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [("h100", torch.float16), ("bf16", torch.bfloat16), ("fp16,steps=wide", torch.float16)],
)
@pytest.mark.parametrize("build", [test_training.cnn, test_training.transformer, test_training.recurrent])
def test_a_module_gives_the_same_bits_live_and_as_a_graph(build, profile, dtype, no_export):
    torch.manual_seed(0)
    model, x = build()
    model, x = model.to(dtype).eval(), x.to(dtype) if x.is_floating_point() else x
    with fakelowp.emulate(profile):
        live = model(x)
    np.testing.assert_array_equal(fakelowp.run(model, x, f"emulator:{profile}")["output"], as_array(live, ""))


def test_scan_says_when_a_modules_own_casts_are_lost():
    def norm(x):
        wide = x.float()
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    x = torch.tensor([[300.0, -300, 100, -100]])
    blind, halved = (fakelowp.scan(norm, each, "h100") for each in (x, x.half()))
    assert blind.harmful
    assert "blind conversion" in str(blind)
    assert ".half()" in str(blind)
    assert not halved.harmful
    assert "blind" not in str(halved) + str(fakelowp.scan(lambda x: x.pow(2), x, "h100"))
