"""The normalisations."""

from functools import partial
from math import prod

import numpy as np

from fakelowp.strategies.sketch import BATCH_ONLY, NEVER, Drawn, Layer, Probe, Sketch, cases, probes

# In fp16, 1e-7 is subnormal and 1e-12 is zero.
EPSILONS = (None, None, None, 1e-3, 0.1, 1e-7, 1e-12)
ROW_RANKS = (2, 2, 2, 3, 4)


def _scale_and_bias(s: Sketch, x: Drawn) -> list[Drawn]:
    return [s.parameter("scale", x.shape[1:2]), s.addend("bias", x.shape[1:2])]


def batch_norm(s: Sketch, x: Drawn, may_train: bool = False) -> Drawn:
    channels = x.shape[1:2]
    inputs = [x, *_scale_and_bias(s, x), s.addend("mean", channels)]
    inputs.append(s.weight("var", np.abs(s.values("var", channels))))
    attributes = s.attributes(epsilon=EPSILONS)
    if may_train and x.size > x.shape[1] and s.rarely("training_mode", 5):
        attributes |= {"training_mode": 1, "also": ("mean", "var"), **s.attributes(momentum=(None, 0.25))}
    return s.add("BatchNormalization", inputs, x.shape, **attributes)


def _row_norm(op: str, s: Sketch, x: Drawn) -> Drawn:
    axis = s.axis(x, first=int(not x.size))
    row = x.shape[axis:]
    inputs = [x, s.parameter("scale", row)]
    also: tuple[str, ...] = ()
    if op == "LayerNormalization":
        inputs += [s.addend("bias", row)] if s.pick("bias", (False, True, True)) else []
        also = ("mean", "inverse_std") if s.rarely("statistics", 5) else ()
    return s.add(op, inputs, x.shape, also=also, axis=axis, **s.attributes(epsilon=EPSILONS))


def caffe2_layer_norm(
    s: Sketch, x: Drawn, op: str = "LayerNorm", after_x: tuple[Drawn, ...] = (), affine: bool = True
) -> Drawn:
    axis = s.axis(x, first=1) % x.rank
    inputs, row = [x, *after_x], (prod(x.shape[axis:]),)
    if affine and s.rarely("affine"):
        inputs += [s.parameter("gamma", row), s.addend("beta", row)]
    also = ("mean", "std") if affine and s.rarely("statistics") else ()
    attributes = s.attributes(epsilon=EPSILONS)
    return s.add(op, inputs, x.shape, also=also, is_float=op == "LayerNorm", axis=axis, **attributes)


def _instance_norm(s: Sketch, x: Drawn) -> Drawn:
    return s.add(
        "InstanceNormalization", [x, *_scale_and_bias(s, x)], x.shape, **s.attributes(epsilon=EPSILONS)
    )


def _group_norm(s: Sketch, x: Drawn) -> Drawn:
    groups = [count for count in sorted({1, 2, 3, 4, 8, 32, x.shape[1]}) if x.shape[1] % count == 0]
    attributes = s.attributes(num_groups=groups, epsilon=EPSILONS)
    return s.add("GroupNormalization", [x, *_scale_and_bias(s, x)], x.shape, **attributes)


_CHANNEL_RANKS = (2, 3, 4, 4, 4, 4, 5)

cases.update(
    {
        "BatchNormalization": Layer(partial(batch_norm, may_train=True), _CHANNEL_RANKS, empty=BATCH_ONLY),
        "SpatialBN": Layer(batch_norm, _CHANNEL_RANKS, empty=BATCH_ONLY),
        **{
            op: Layer(partial(_row_norm, op), ROW_RANKS, -1, BATCH_ONLY)
            for op in ("LayerNormalization", "RMSNormalization")
        },
        "LayerNorm": Layer(caffe2_layer_norm, ROW_RANKS, -1, BATCH_ONLY),
        "InstanceNormalization": Layer(_instance_norm, (3, 4, 4), -1, BATCH_ONLY),
        "GroupNormalization": Layer(_group_norm, (3, 4, 4), -1, NEVER, 300, scales=True),
    }
)
probes.update(
    {
        "BatchNormalization": Probe(
            ((2, 64, 4, 4), *[(64,)] * 4), apart=lambda training_mode, **_: "in training" * training_mode
        ),
        "LayerNormalization": Probe(((64, 70), (70,), (70,)), 70),
    }
)
