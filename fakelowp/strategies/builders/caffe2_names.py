"""Caffe2's other names for what the builders cover, and its fake operators."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fakelowp.frontends.caffe2.operators.fakes import FAKES, pin_of
from fakelowp.strategies.sketch import Builder, Layer, Sketch, Tensor

_ALIASES = {
    "FbFCPacked": "FC",
    "FCTransposed": "FC",
    "Negative": "Neg",
    "GroupNorm": "GroupNormalization",
    "InstanceNorm": "InstanceNormalization",
    "ExpandDims": "Unsqueeze",
}


def _pinned(fake: str, twin: Callable[..., Any], s: Sketch, *inputs: Tensor) -> Any:
    s.pinned = pin_of(fake)
    return twin(s, *inputs)


def caffe2_builders(builders: Mapping[str, Builder]) -> dict[str, Builder]:
    more = {alias: builders[name] for alias, name in _ALIASES.items()}
    for name, fake in FAKES.items():
        twin = builders[fake.twin]
        if isinstance(twin, Layer):
            more[name] = replace(twin, apply=partial(_pinned, name, twin.apply))
        else:
            more[name] = partial(_pinned, name, twin)
    return more
