"""What can be swept, under which names, and how a name becomes a case."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.float_flags import default_flags
from fakelowp.frontends.caffe2.operators.fakes import FAKES, SAME_CASES, pin_of
from fakelowp.profiles import Format, parse_format
from fakelowp.profiles.formats import format_of
from fakelowp.records import Trait, names_with
from fakelowp.strategies.case import Blueprint, Case
from fakelowp.strategies.sketch import Builder, Choose, Drawn, Layer, Sketch, cases, nets
from fakelowp.strategies.values import EXHAUSTIVE, REGIMES


def _pinned(fake: str, twin: Callable[..., Any], s: Sketch, *inputs: Drawn) -> Any:
    s.pinned = pin_of(fake)
    return twin(s, *inputs)


def _fake(name: str, twin: Builder) -> Builder:
    if isinstance(twin, Layer):
        return replace(twin, apply=partial(_pinned, name, twin.apply))
    return partial(_pinned, name, twin)


BUILDERS = cases.all | {alias: cases.all[name] for alias, name in SAME_CASES.items()}
BUILDERS |= {name: _fake(name, cases.all[fake.twin]) for name, fake in FAKES.items()}
# What a sweep covers when no operator is named. The other names are special cases or parts of these.
# Those in a domain are one runtime's own.
DEFAULT = (*(name for name in names_with(Trait.COMPUTES) if "." not in name), *nets.all)

_EXHAUSTIVE_AT, _EXHAUSTIVE_EVERY = 10, 100
# A case at a real size costs as much as ten to a hundred small ones, so long sweeps have fewer.
_REAL_AT, _REAL_EVERY, _THINNED_FROM, _THINNING = 11, 5, 200, 5
# The first is the default sweep's one, which must be quick.
_FIRST_ROOM, _ROOMS = 2**16, (2**20, 2**18, 2**18, 2**18)
_GOLDEN_RATIO = 1.618033988749895


def operators() -> list[str]:
    """Every name that has cases: ONNX operators, Caffe2 operators and nets."""
    return sorted(BUILDERS)


def canonical(name: str, where: str = "", also: Iterable[str] = ()) -> str:
    by_lower_case = {known.lower(): known for known in (*also, *operators())}
    if str(name).strip().lower() not in by_lower_case:
        raise unknown("operator", name, by_lower_case.values(), where)
    return by_lower_case[name.strip().lower()]


def regimes_of(operator: str) -> Sequence[str]:
    builder = BUILDERS[operator]
    return (*REGIMES, EXHAUSTIVE) if isinstance(builder, Layer) and builder.unary else REGIMES


def open_blueprint(operator: str, format: str | Format, dtype: Any, regime: str | None) -> Blueprint:
    """Checks a caller's wishes, and leaves all else open."""
    operator = operator if operator in BUILDERS else canonical(operator)
    if regime is not None and regime not in regimes_of(operator):
        raise unknown("regime", regime, regimes_of(operator), f"cases of {operator}")
    format = format if isinstance(format, Format) else parse_format(format)
    choices = {"regime": regime} if regime else {}
    return Blueprint(operator, format, None if dtype is None else float_dtype(dtype), choices)


def float_dtype(given: Any) -> np.dtype:
    try:
        dtype = parse_format(given).dtype if isinstance(given, str) else np.dtype(given)
    except TypeError:
        dtype = None
    if dtype is None or not format_of(dtype):
        raise Error(f"{given} is not a float type that tensors can have")
    return dtype


@default_flags
def build(
    blueprint: Blueprint, choose: Choose = itemgetter(0), choose_main_size: Choose | None = None
) -> Case:
    """By default, whatever the blueprint leaves open is as simple as can be."""
    sketch = Sketch(blueprint, regimes_of(blueprint.operator), choose, choose_main_size or choose)
    BUILDERS[blueprint.operator](sketch)
    return sketch.finish()


@default_flags
def case_at(
    operator: str,
    seed: int,
    index: int,
    *,
    format: str | Format = "fp16",
    dtype: Any = None,
    regime: str | None = None,
) -> Case:
    """The case that a sweep with this seed runs as the operator's example number `index`, from 0."""
    operator = operator if operator in BUILDERS else canonical(operator)
    room = 0
    if regime is None:  # taking turns, so that even a short sweep meets them all
        exhaustive = index % _EXHAUSTIVE_EVERY == _EXHAUSTIVE_AT and EXHAUSTIVE in regimes_of(operator)
        regime = EXHAUSTIVE if exhaustive else REGIMES[(index + 1) % len(REGIMES)]
        nth, rest = divmod(index - _REAL_AT, _REAL_EVERY * (1 if index < _THINNED_FROM else _THINNING))
        if nth >= 0 and not rest and not exhaustive:
            room = _ROOMS[nth % len(_ROOMS)] if nth else _FIRST_ROOM
            regime = regime if nth % 3 == 2 else "ordinary"  # a tile's fault needs no special values
    # Of Python's generator, only random() is promised to give the same numbers in every release.
    uniform = random.Random(f"{operator} {seed} {index}").random
    # Steps of the golden ratio take each regime through all sizes, with none of the long gaps of chance.
    lap, turn = divmod(index, len(REGIMES))
    spot = (random.Random(f"{operator} {seed}").random() + lap * _GOLDEN_RATIO + turn * 5 / len(REGIMES)) % 1
    return build(
        replace(open_blueprint(operator, format, dtype, regime), room=room),
        lambda options: options[int(uniform() * len(options))],
        lambda sizes: sizes[int(spot * len(sizes))],
    )
