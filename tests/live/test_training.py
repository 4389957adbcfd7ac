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
