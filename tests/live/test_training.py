import copy

import pytest
import torch
from torch import nn

import fakelowp


def cnn():
    layers = [
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=2), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(8, 4, 2, 2), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 5)),
    ]
    return nn.Sequential(*layers), torch.randn(16, 3, 12, 12)


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    model = nn.Sequential(
        nn.Embedding(20, 16), nn.TransformerEncoder(block, 2), nn.Flatten(), nn.Linear(96, 5)
    )
    return model, torch.randint(20, (16, 6))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(16, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[1][0])


def recurrent():
    return Recurrent(), torch.randn(16, 5, 4)


def gradients(model, x, labels, dtype):
    model = copy.deepcopy(model)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = nn.functional.cross_entropy(model(x), labels)
    (loss * 256).backward()
    return {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("profile", "dtype", "tolerance"),
    [("fp32", torch.float32, 2e-5), ("h100", torch.float16, 0.03), ("bf16", torch.bfloat16, 0.15)],
)
@pytest.mark.parametrize("build", [cnn, transformer, recurrent])
def test_gradients_agree_with_torchs(build, profile, dtype, tolerance):
    torch.manual_seed(0)
    (model, x), labels = build(), torch.randint(5, (16,))
    want = gradients(model, x, labels, torch.float32)
    with fakelowp.emulate(profile) as device:
        got = gradients(model, x, labels, dtype)
    errors = {name: ((got[name] - want[name]).norm() / want[name].norm()).item() for name in want}
    assert max(errors.values()) < tolerance, errors
    assert any(name.endswith("_backward") for name in device.emulated)


@pytest.mark.parametrize("build", [cnn, transformer])
def test_a_model_trains_under_autocast_with_a_gradient_scaler(build):
    torch.manual_seed(0)
    (model, x), labels = build(), torch.randint(5, (16,))
    optimiser, scaler, losses = torch.optim.AdamW(model.parameters(), 0.02), torch.amp.GradScaler("cpu"), []
    with fakelowp.emulate("h100"):
        for _ in range(12):
            optimiser.zero_grad()
            with torch.autocast("cpu", torch.float16):
                losses.append(nn.functional.cross_entropy(model(x), labels))
            scaler.scale(losses[-1]).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_follows_the_profile(foreach):
    def stepped(profile):
        weight = nn.Parameter(torch.ones(100, dtype=torch.float16))
        weight.grad = torch.ones_like(weight)
        with fakelowp.emulate(profile):
            torch.optim.SGD([weight], 1e-5, foreach=foreach).step()
        return weight.detach()

    assert stepped("fp16").eq(1).all()
    assert stepped("fp16,rounding=toward_zero").eq(1 - 2**-11).all()


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bags_train(mode):
    def gradient():
        torch.manual_seed(0)
        bags = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=4)
        bags(torch.tensor([1, 4, 1, 2, 5, 1]), torch.tensor([0, 3, 3])).square().sum().backward()
        return bags.weight.grad

    with fakelowp.emulate("fp32"):
        got = gradient()
    torch.testing.assert_close(got, gradient())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {"maximize": True}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {}),
    ],
)
def test_a_fused_optimiser_updates_all_of_its_state(kind, options, dtype):
    def trained():
        weight = nn.Parameter(torch.linspace(-1, 2, 12, dtype=dtype))
        optimiser = getattr(torch.optim, kind)([weight], lr=0.1, fused=True, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for factor in (1, 2, torch.inf, 3):
            optimiser.zero_grad()
            scaler.scale((weight * weight).sum() * factor).backward()
            scaler.step(optimiser)
            scaler.update()
        return weight, weight.grad, optimiser.state[weight]

    with fakelowp.emulate("fp32") as device:
        ours = trained()
    torch.testing.assert_close(ours, trained())
    assert device.emulated[f"aten._fused_{kind.lower()}_"] == 4


def grouped(*shapes, ends=(4, 4, 8)):
    return lambda a, b: torch._grouped_mm(a, b, torch.tensor(ends, dtype=torch.int32)), shapes


def flexible(q, k, v):
    from torch.nn.attention.flex_attention import flex_attention

    return (
        flex_attention(q.detach(), k.detach(), v.detach(), lambda s, b, h, i, j: s + (i - j) / 4) + q * k * v
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        grouped((8, 4), (3, 4, 12)),
        grouped((4, 8), (8, 12)),
        grouped((3, 4, 12), (12, 8)),
        (lambda v, g: torch._weight_norm(v, g, 0), [(4, 3, 2), (4, 1, 1)]),
        (lambda v, g: torch._weight_norm(v, g, 2), [(4, 3, 2), (1, 1, 2)]),
        (nn.ReplicationPad2d((1, 2, 0, 3)), [(1, 2, 3, 4)]),
        (nn.AdaptiveAvgPool3d((2, 3, 4)), [(2, 2, 5, 4, 6)]),
        (flexible, [(1, 2, 5, 4)] * 3),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.detach(),)) * x, [(3,)]),
    ],
)
def test_less_common_layers_agree_with_torch_forward_and_backward(function, shapes):
    def results():
        torch.manual_seed(0)
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        y = function(*inputs)
        return y, torch.autograd.grad(y, inputs, torch.randn(y.shape))

    with fakelowp.emulate("fp32"):
        ours = results()
    with fakelowp.emulate("fp16,cast=all"):
        narrow = results()
    torch.testing.assert_close(ours, results())
    torch.testing.assert_close(ours, narrow, rtol=0.02, atol=0.02)
    assert not ours[1][0].equal(narrow[1][0])
