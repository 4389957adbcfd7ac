"""Compiles one node of a graph by itself: under a profile, in fp32, or on a fallback."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp.backends.protocol import Backend, Program
from fakelowp.emulator.engine import EmulatorEngine
from fakelowp.errors import Error
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.plan import Plan
from fakelowp.graph.program import PlannedProgram
from fakelowp.profiles import Arithmetic, Profile
from fakelowp.profiles.formats import BF16, FP16, FP32, Format, format_of
from fakelowp.records import OPERATORS, Trait


def widened(profile: Profile) -> Profile:
    """The same recipes, and so the same steps, in plain fp32. Any other knob, now or to come, is off."""
    kept = {"padding", "maximum", *(operator.recipe for operator in OPERATORS.all.values())}

    def recipes(knobs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in knobs.items() if name in kept}

    operators = {name: recipes(knobs) for name, knobs in profile.operators.items()}
    everywhere = {**recipes(profile.everywhere), "format": FP32, "cast": "all"}
    return Profile("wide", knobs=recipes(profile.knobs), operators=operators, everywhere=everywhere)


def spared(profile: Profile, arithmetic: Arithmetic, events: Collection[str]) -> Profile:
    """The same digits with fp32's range, or the same format with sums in fp32, or both."""
    accumulator = FP32 if "stall" in events else arithmetic.for_sums.format
    formats: dict[str, Any] = {"format": arithmetic.format, "accumulator": accumulator}
    if "overflow" in events or "underflow" in events:
        general = {**profile.knobs, **profile.everywhere}
        formats |= {knob: general.get(knob) for knob in ("activations", "weights")}
        narrow = {knob: each for knob, each in formats.items() if isinstance(each, Format) and each.is_narrow}
        formats |= {knob: f"e8m{each.mantissa_bits}" for knob, each in narrow.items()}
    knobs = {knob: str(each) for knob, each in formats.items() if each}
    return replace(profile, tensor_cores=()).with_knobs(
        **knobs, alignment_bits=0, block_sum="chain", cast="all"
    )


class WideProgram(PlannedProgram):
    """It keeps its weights packed, since only the wide run is repeated often enough to be worth a copy."""

    def __init__(self, piece: Graph, profile: Profile) -> None:
        super().__init__(piece, profile, EmulatorEngine(keeps_constants=bool(piece.inputs)))

    def output_dtype(self, plan: Plan, name: str) -> np.dtype | None:
        is_code = plan.graph.producers[name].has(Trait.QUANTISES)
        return FP32.dtype if is_code else super().output_dtype(plan, name)


def moved(node: Node, live: Mapping[str, np.ndarray]) -> Tensors | None:
    """Moves give views here, so that a transposed weight is not held twice."""
    arrays: Sequence[Any] = [live[name] if name else None for name in node.inputs]
    try:
        results = arrays[:1] if node.has(Trait.CASTS) else node.operator.exactly(arrays, node.settings)
    except (Error, ValueError, LookupError, TypeError, ArithmeticError):
        return None  # the engine will meet the same fault, and explain it
    named = {name: each for name, each in zip(node.outputs, results, strict=False) if name}
    return named if len(results) >= len(node.outputs) else None


def in_float32(backend: Backend, piece: Graph) -> Program:
    """A fallback runs in the declared types, which in a half model would spoil the wide run too."""

    def is_narrow(dtype: np.dtype | None) -> bool:
        return format_of(dtype) in (FP16, BF16)

    def widen(tensors: Mapping[str, np.ndarray]) -> Tensors:
        return {name: x.astype(np.float32) if is_narrow(x.dtype) else x for name, x in tensors.items()}

    inputs = {
        name: replace(type, dtype=np.dtype(np.float32)) if is_narrow(type.dtype) else type
        for name, type in piece.inputs.items()
    }
    try:
        program = backend.compile(replace(piece, inputs=inputs, constants=widen(piece.constants)))
    except Error:  # the operator, or one of its attributes, insists on the narrow type
        return backend.compile(piece)
    return lambda feeds: program(widen(feeds))
