"""fakelowp.round and fakelowp.matmul: a profile's arithmetic on plain arrays."""

import sys
from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np

from fakelowp.emulator.direct import multiply_matrices, round_array, round_scaled
from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.graph.shapes import product_shape, require_broadcast
from fakelowp.operators.products.records import MATMUL
from fakelowp.profiles import KNOBS, Profile, Rounding, load_profile
from fakelowp.profiles.formats import FP64, Scaling, format_of, is_scaled, parse_operand_format
from fakelowp.profiles.loading import split_options


@default_flags
def round(
    x: Any,
    format: Any,
    *,
    rounding: str = "nearest_even",
    subnormals: str = "keep",
    overflow: str | None = None,
    seed: int = 0,
    scale_rounding: str = "floor",
) -> np.ndarray:
    """Rounds each value of `x` once to `format`, and returns float32.

    `x` is a NumPy, ml_dtypes or torch tensor of any float type, or anything that NumPy makes one of.
    NaN stays NaN. `overflow` defaults to "inf", but to "saturate" in a scaled format, whose groups run
    along the last axis. Stochastic rounding depends on `seed` and each value's position alone.
    """
    array, target = _as_array(x, "x"), parse_operand_format(_format_name(format))
    seed, scale_rounding = KNOBS["seed"].parse(seed), KNOBS["scale_rounding"].parse(scale_rounding)
    if scale_rounding != "floor" and getattr(target, "recipe", "") != "mx":
        raise Error(f"scale_rounding is for the MX formats, not {target}")
    if isinstance(target, Scaling):
        element = Rounding(target.element, *_modes(rounding, subnormals, overflow or "saturate"))
        if target.bits and element != Rounding(target.element, overflow="saturate"):
            raise Error(f"{target} always rounds to nearest even, and saturates")
        return np.asarray(round_scaled(array, target, element, scale_rounding, seed), order="C")
    if target == FP64:
        raise Error("fakelowp.round returns float32, which cannot hold fp64")
    return round_array(array, Rounding(target, *_modes(rounding, subnormals, overflow or "inf")), seed)


def _modes(rounding: str = "nearest_even", subnormals: str = "keep", overflow: str = "saturate") -> list[str]:
    settings = {"rounding": rounding, "subnormals": subnormals, "overflow": overflow}
    return [KNOBS[knob].parse(value) for knob, value in settings.items()]


@default_flags
def matmul(a: Any, b: Any, c: Any = None, profile: str | PathLike[str] | Profile = "nnpi") -> np.ndarray:
    """MatMul's accumulator, starting from `c`, as float32. Shapes are those of numpy.matmul.

    The result is not rounded to the profile's format. The emulator computes it, unless the profile
    is written as a backend: "reference:h100".
    """
    left, right = _as_array(a, "a"), _as_array(b, "b")
    shape = product_shape(left.shape, right.shape)
    start = None if c is None else _as_array(c, "c")
    if start is not None:
        require_broadcast("c", start.shape, shape)
        start = np.broadcast_to(start, shape)
    multiply, scale = multiply_matrices, round_scaled
    if isinstance(profile, str):
        engine, _, rest = profile.partition(":")
        if engine.lower() == "reference":
            from fakelowp.reference import matmul as on_reference
            from fakelowp.reference import round_scaled as scaled_on_reference

            multiply, scale = on_reference, scaled_on_reference
        profile = rest or "nnpi" if engine.lower() in ("reference", "emulator") else profile
        left, right, profile = _with_scaled_format(left, right, profile, scale)
    result = multiply(left, right, start, load_profile(profile).arithmetic(MATMUL.name))
    with np.errstate(over="ignore"):  # from an fp64 accumulator
        return np.asarray(result, np.float32, order="C")


def _with_scaled_format(
    a: np.ndarray, b: np.ndarray, profile: str, scale: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray, str | Profile]:
    """A scaled `format` is that of both operands. With no tensor core, they are multiplied as they are."""
    name, given = split_options(profile)
    knobs = {knob.lower(): value for knob, value in given.items()}
    format = parse_operand_format(knobs["format"]) if is_scaled(knobs.get("format", "")) else None
    if not isinstance(format, Scaling):
        return a, b, profile
    base = load_profile(name)
    if base.tensor_cores:
        return a, b, base.with_knobs(**{"activations": format, "weights": format, **knobs, "format": "bf16"})
    own = {knob: knobs.pop(knob) for knob in ("rounding", "subnormals", "overflow") if knob in knobs}
    scale_rounding = KNOBS["scale_rounding"].parse(knobs.pop("scale_rounding", "floor"))
    element, seed = Rounding(format.element, *_modes(**own)), KNOBS["seed"].parse(knobs.pop("seed", 0))
    k_last = np.swapaxes(b, -1, -min(b.ndim, 2))
    a, k_last = (scale(operand, format, element, scale_rounding, seed) for operand in (a, k_last))
    knobs = {"accumulator": str(base.arithmetic(MATMUL.name).for_sums.format), **knobs, "format": "fp32"}
    return a, np.swapaxes(k_last, -1, -min(b.ndim, 2)), base.with_knobs(**knobs)


def _format_name(format: Any) -> str:
    """Takes a name, or a NumPy, ml_dtypes or torch type."""
    return getattr(format, "__name__", str(format)).removeprefix("torch.")


def _as_array(x: Any, name: str) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    try:
        array = np.asarray(x)
    except (ValueError, TypeError) as error:
        raise Error(f"{name} is not an array of numbers: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "biu" and not format_of(array.dtype):
        raise Error(f"{name} must hold real numbers of at most 64 bits, not {array.dtype}")
    return array
