"""The changes to a guess that a search tries. Each tier is a function from a guess to changes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from fakelowp.errors import Error
from fakelowp.probing.evidence import ROUNDED, Guess, arithmetic_of
from fakelowp.profiles import KNOBS, Format, parse_format
from fakelowp.profiles.arithmetic import MODES, OVERFLOWS, SUBNORMALS
from fakelowp.profiles.formats import FORMATS, FP32, FP64

# The general knobs with their deterministic values, and each one's forms for single sites.
FAMILIES = {
    "rounding": tuple(mode for mode in MODES if mode != "stochastic"),
    "subnormals": SUBNORMALS,
    "overflow": OVERFLOWS,
}
SITES = {
    family: tuple(
        name for site in ("input", "product", "accumulator", "block") if (name := f"{site}_{family}") in KNOBS
    )
    for family in FAMILIES
}
NO_SITES = {site: None for names in SITES.values() for site in names}
# The knobs that say how a sum is made, outside a tensor core.
SUMMING = (
    *(name for name in KNOBS if name.startswith(("accumulator", "lane"))),
    *("block", "block_subnormals", "split", "order"),
)

NAMED = tuple(each for each in FORMATS.values() if each != FP64)
_ACCUMULATORS = (*NAMED, FP64)
_EITHER = (True, False)


def grid(**values: Iterable[Any]) -> Iterator[Guess]:
    """Every combination."""
    return (dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))


def with_results(guess: Guess, family: str, value: str) -> Guess:
    """The change that sets a general knob for results alone, and leaves the other sites as they are."""
    cleared = {family: value, **dict.fromkeys(SITES[family])}
    change: dict[str, Any] = dict(cleared)
    for site in SITES[family]:
        if (kept := _at(guess, site)) != _at({**guess, **change}, site):
            change[site] = kept
    return change


def _at(guess: Guess, knob: str) -> str | None:
    """The value that a site's knob has in effect."""
    full, (site, family) = arithmetic_of(guess), knob.split("_")
    rounding = {
        "input": full.for_input(),
        "product": full.for_products,
        "accumulator": full.for_sums,
        "block": full.for_block_totals,
    }[site]
    return getattr(rounding, "mode" if family == "rounding" else family, None)


def pinned(guess: Guess, site: str) -> Guess:
    """The knobs that keep a site's rounding as it is, whatever its format becomes."""
    return {f"{site}_{family}": _at(guess, f"{site}_{family}") for family in FAMILIES}


def general_roundings(guess: Guess) -> Iterator[Guess]:
    for family, values in FAMILIES.items():
        yield from ({family: value, **dict.fromkeys(SITES[family])} for value in values)
        yield from ({family: value} for value in values)


def general(guess: Guess) -> Iterator[Guess]:
    yield from general_roundings(guess)
    yield from grid(fma=_EITHER, **{ROUNDED: _EITHER})
    yield from grid(format=NAMED)
    yield from grid(accumulator=_ACCUMULATORS)
    yield from ({"format": each, "accumulator": each} for each in NAMED)


def single_sites(guess: Guess) -> Iterator[Guess]:
    for family, values in FAMILIES.items():
        yield from ({site: value} for site in SITES[family] for value in values)
        yield from (with_results(guess, family, value) for value in values)
    # The total of the blocks follows the accumulator, unless it is held back.
    yield from grid(accumulator_subnormals=SUBNORMALS, block_subnormals=[_at(guess, "block_subnormals")])


def formats_together(guess: Guess) -> Iterator[Guess]:
    """Each of these can stand in for another on most inputs, so one change alone may not help."""
    yield from grid(accumulator=_ACCUMULATORS, fma=_EITHER, **{ROUNDED: _EITHER})
    yield from grid(format=NAMED, accumulator=_ACCUMULATORS, fma=_EITHER)


def unnamed_formats(guess: Guess) -> Iterator[Guess]:
    full = arithmetic_of(guess)
    yield from grid(format=near(full.format))
    yield from grid(accumulator=near(full.for_sums.format))
    yield from ({"format": each, "accumulator": each} for each in near(full.format))


def near(format: Format) -> Iterator[Format]:
    """Formats that differ in the mantissa, or in the exponent and the special values."""
    format = FP32 if format == FP64 else format
    yield from _parsed(f"e{format.exponent_bits}m{bits}{format.specials}" for bits in range(1, 24))
    yield from with_mantissa(format.mantissa_bits)


def with_mantissa(bits: int) -> Iterator[Format]:
    kinds = ("ieee", "fn", "fnuz", "finite")
    return _parsed(f"e{exponent}m{bits}{kind}" for exponent in range(2, 9) for kind in kinds)


def _parsed(names: Iterable[str]) -> Iterator[Format]:
    for name in names:
        with suppress(Error):  # too wide for fp32
            short = name.removesuffix("ieee")
            yield parse_format(name if short in FORMATS else short)


def tensor_core(guess: Guess) -> Iterator[Guess]:
    if guess.get("alignment_bits"):
        yield from grid(alignment_bits=KNOBS["alignment_bits"].values[1:])
        yield from grid(kept_bits=KNOBS["kept_bits"].values[::-1])
        yield from grid(accumulator_rounding=FAMILIES["rounding"])


def tensor_core_pairs(guess: Guess) -> Iterator[Guess]:
    """Keeping few bits can pass for rounding the result, and hides how the accumulator rounds."""
    if guess.get("alignment_bits"):
        modes = FAMILIES["rounding"]
        yield from grid(kept_bits=KNOBS["kept_bits"].values[::-1], accumulator_rounding=modes)
        for mode, change in product(modes, grid(kept_bits=[None], accumulator_rounding=modes)):
            yield {**with_results(guess, "rounding", mode), **change, ROUNDED: True}


def least_exponent(guess: Guess) -> Iterator[Guess]:
    """A tensor core's floor on exponents shows only near the bottom of the accumulator's range."""
    if guess.get("alignment_bits"):
        bottom = max(arithmetic_of(guess).for_sums.format.min_exponent, FP32.min_exponent)
        yield from grid(min_exponent=(None, *range(bottom - 30, min(bottom + 12, 1))))
