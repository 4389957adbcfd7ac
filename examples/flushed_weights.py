"""A model that MI250's flushing breaks, and an H100 does not.

Its inputs are raw 16-bit sensor readings, and their normalisation is folded into the first layer, as
exporters do. That leaves the layer's weights subnormal in fp16. An MI250 reads those as zero.
"""

import torch
from torch import nn

import fakelowp

FULL_SCALE = 16384

torch.manual_seed(0)
centres, labels = torch.randn(10, 64), torch.randint(10, (2048,))
signals = centres[labels] / 2 + torch.randn(len(labels), 64) / 2
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimiser = torch.optim.SGD(model.parameters(), 0.5)
for _ in range(100):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(signals[:1536]), labels[:1536]).backward()
    optimiser.step()

model.requires_grad_(False)
model[0].weight /= FULL_SCALE
readings, labels = signals[1536:] * FULL_SCALE, labels[1536:]

accuracy = {}
for device, dtype in (
    ("h100", torch.float16),
    ("mi250", torch.float16),
    ("mi300", torch.float16),
    ("mi250", torch.bfloat16),
):
    with fakelowp.emulate(device):
        guesses = model.to(dtype)(readings.to(dtype)).argmax(1)
    accuracy[device, dtype] = (guesses == labels).float().mean().item()
    print(f"{device:6} {dtype!s:15} {accuracy[device, dtype]:.0%} right")
assert accuracy["mi250", torch.float16] < 0.2 < 0.95 < accuracy["h100", torch.float16]
