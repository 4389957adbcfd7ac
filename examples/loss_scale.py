"""Training in fp16 stands still, as its gradients underflow. `watch` says where, and gives a loss scale."""

import torch
from torch import nn

import fakelowp

torch.manual_seed(0)
x = torch.randn(512, 16)
y = 1e-3 * (x @ torch.randn(16, 32)).tanh()  # small targets, so the mean's gradients are tiny


def train(scale, steps, watch=False):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 32, bias=False))
    nn.init.zeros_(model[2].weight)
    optimiser = torch.optim.Adam(model.parameters(), 2e-5, eps=1e-14)
    with fakelowp.emulate("h100", watch=watch) as device:
        for _ in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = 0.1 * nn.functional.mse_loss(model(x), y)
            optimiser.zero_grad()
            (loss * scale).backward()
            for weight in model.parameters():
                weight.grad /= scale
            optimiser.step()
    return loss.item(), device


start, device = train(1, steps=2, watch=True)
finding = next(each for each in device.findings if each.backward)
print(finding)
low, high = finding.loss_scales
stuck, mended = train(1, steps=40)[0], train(low, steps=40)[0]
print(
    f"The loss goes from {start:.2e} to {stuck:.2e} unscaled, and to {mended:.2e} with a scale of {low:.0f}."
)
assert stuck > 0.99 * start > 2 * mended
