"""The formats that recorded products allow, whatever the rest of the arithmetic is."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, product, zip_longest

import numpy as np

from fakelowp.probing import moves
from fakelowp.probing.evidence import Guess, Products, arithmetic_of, codes
from fakelowp.profiles import Format, Rounding, parse_format
from fakelowp.profiles.formats import FP32, FP64
from fakelowp.reference.rounding import round_to

_MOST_UNNAMED = 4


def roundings(format: Format) -> list[Rounding]:
    """Every deterministic way to round to a format."""
    if format == FP64:
        return [Rounding(format)]
    return [Rounding(format, *each) for each in product(*moves.FAMILIES.values())]


def input_roundings(singles: Products, close: Products) -> dict[Format, list[Rounding]]:
    """From `single_products` and `close_factors`. The likeliest format comes first.

    Values that round to the same input must give the same row of products. That rules out a rounding
    that is too coarse, and the coarsest one left explains the most.
    """
    cells, close_cells = _cell_counter(singles), _cell_counter(close)
    widths = product(range(1, FP32.mantissa_bits), moves.FAMILIES["rounding"])
    fitting = (bits for bits, mode in widths if close_cells(Rounding(Format("", 8, bits), mode)))
    bits = next(fitting, FP32.mantissa_bits)
    formats = [each for each in moves.NAMED if each.mantissa_bits >= bits] + [*moves.with_mantissa(bits)]
    counts = {
        format: {each: count for each in roundings(format) if (count := cells(each))}
        for format in dict.fromkeys(formats)
    }
    ranked = sorted(filter(counts.get, counts), key=lambda each: min(counts[each].values()))
    named, unnamed = ([each for each in ranked if (each in moves.NAMED) == kind] for kind in (True, False))
    return {each: list(counts[each]) for each in _in_turn(named, unnamed[:_MOST_UNNAMED])}


def _cell_counter(products: Products) -> Callable[[Rounding], int]:
    """Counts the inputs that a rounding leaves apart, or gives 0 if it merges two whose products differ."""
    given = products.a[0, :, 0]
    rows = np.unique(codes(products.results[0]), axis=0, return_inverse=True)[1].ravel()

    def count(rounding: Rounding) -> int:
        _, first, cell = np.unique(codes(round_to(given, rounding)), return_index=True, return_inverse=True)
        return len(first) if np.array_equal(rows[first][cell], rows) else 0

    return count


def likely_accumulators(guess: Guess, evidence: Sequence[Products], rng: np.random.Generator) -> list[Format]:
    """The guess's own, and the width that gives the most results of three terms, whatever its range."""
    own = arithmetic_of(guess).for_sums.format
    samples = [each.sample(each.wrong(guess), rng) for each in evidence if each.a.shape[-1] == 3][-1:]

    def misses(format: Format) -> float:
        changes = moves.grid(accumulator=[format], accumulator_rounding=moves.FAMILIES["rounding"])
        return min(
            sum(weights @ part.wrong({**guess, **each}) for part, weights in samples) for each in changes
        )

    widths = [parse_format(f"e8m{bits}") for bits in range(FP32.mantissa_bits, 0, -1)]
    return [own, min(widths, key=misses)] if samples else [own]


def accumulators(evidence: Iterable[Products], format: Format, likely: Sequence[Format]) -> list[Format]:
    """Those that hold every result, the likeliest first."""
    sizes = np.unique(np.abs(np.concatenate([each.results.ravel() for each in evidence])))
    # Rounding a result, or saturating it, can take it past the accumulator's largest value.
    sizes = sizes[sizes < format.largest][:-1]
    mantissas = np.frexp(sizes.astype(np.float64))[0]
    bits = next(
        each for each in range(1, FP32.mantissa_bits + 1) if not (np.ldexp(mantissas, each + 1) % 1).any()
    )

    def holding(formats: Iterable[Format]) -> list[Format]:
        return [each for each in formats if np.array_equal(round_to(sizes, Rounding(each)), sizes)]

    named = sorted(holding(moves.NAMED), key=lambda each: (each.mantissa_bits, each.exponent_bits))
    # The widest range comes first, since only a long sum could refute a narrower one.
    tightest = holding([parse_format(f"e8m{bits}"), *moves.with_mantissa(bits)])[:_MOST_UNNAMED]
    ordered = (*holding([*likely, format]), *named, FP64, *tightest, *holding(moves.near(likely[-1])))
    return list(dict.fromkeys(ordered))


def _in_turn(*lists: list[Format]) -> Iterable[Format]:
    return filter(None, chain.from_iterable(zip_longest(*lists)))
