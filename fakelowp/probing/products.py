"""Learns a device's matrix product, and tests the answer."""

from collections.abc import Iterator

import numpy as np

from fakelowp.errors import Error
from fakelowp.probing import experiments, moves
from fakelowp.probing.consistency import inconsistency
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import ROUNDED, Guess, Products, arithmetic_of, differing
from fakelowp.probing.known_units import known_units
from fakelowp.probing.long_sums import fitted_to_long_sums
from fakelowp.probing.match_rates import MatchRate
from fakelowp.probing.order import OrderFound, find_order
from fakelowp.probing.search import KnobSearch, Tier, without_defaults
from fakelowp.probing.sieve import Sieve
from fakelowp.probing.trees import IN_INDEX_ORDER
from fakelowp.profiles import Format
from fakelowp.profiles.formats import FP16, FP32
from fakelowp.strategies import REGIMES

_EFFORT, _SIEVE_EFFORT = 3000, 4000
_ATTEMPTS = 4
_SHORT, _LONG = 70, 1100
_CACHE_BLOCK = 300  # a longer block is likely to be a library's tile, which changes with the shape
_FIRST_GUESS = {"format": FP16, "accumulator": FP32, ROUNDED: True}
_LAST_TIERS = (moves.single_sites, moves.unnamed_formats, moves.formats_together)
# Terms, and then rows and columns for each regime.
_TO_LEARN_FROM = ((2, 6, 3), (5, 6, 3), (19, 4, 2))
_TO_TEST_ON = ((1, 3, 2), (3, 5, 3), (8, 5, 3), (33, 4, 2), (130, 3, 2), (1030, 2, 1))


def _require_a_product(device: Multiplier) -> None:
    """RDNA3 is a step off even here."""
    if not np.allclose(device(np.eye(2)[::-1], np.array([[1, 0], [-2, 1]])), [[-2, 1], [1, 0]], 1e-6, 1e-6):
        raise Error("it does not multiply matrices: even a product of small whole numbers is wrong")


def outline(device: Multiplier, rng: np.random.Generator) -> tuple[KnobSearch[Products], Sieve, Guess]:
    """A first guess, which has the format. It comes from sums of one term, which have no order."""
    _require_a_product(device)
    singles = Products.measured(device, experiments.single_products(rng))
    search, sieve = KnobSearch(rng, _EFFORT, [singles]), Sieve(device, singles, rng, _SIEVE_EFFORT)
    guess = search.fit(_FIRST_GUESS, (moves.general, moves.formats_together))
    if search.misses(guess):
        # A block of one term has every step that any other order has.
        guess = sieve.fit({**guess, "block": 1}, [], [singles]) or guess
    return search, sieve, guess


def learn_product(
    device: Multiplier, rng: np.random.Generator, may_be_accumulators: bool = False
) -> tuple[Guess, MatchRate]:
    _require_a_product(device)
    for name, guess in known_units(device):
        trial, failed = _tested(device, guess, rng)
        if not failed:
            trial.remarks.append(f"it is the matrix unit of the built-in profile {name}")
            return guess, trial
    search, sieve, guess = outline(device, rng)
    formats: tuple[Format, ...] = ()
    long_sums_fit = True
    doubt = inconsistency(device, guess["format"], _SHORT, rng)
    for attempt in range(1, _ATTEMPTS + 1):
        # Directed inputs suit the formats that they were built for.
        if formats != _formats(guess):
            if formats[:1] != (guess["format"],):
                order = find_order(device, guess["format"], rng)
                guess = {**guess, **order.changes[0]}
                # Until long sums have shown the order, only two terms are sure not to depend on it.
                sizes = _TO_LEARN_FROM[: 1 if order.exact and not order.terms else None]
                search.add(*(_random(device, guess["format"], rng, *each) for each in sizes))
            formats = _formats(guess)
            search.add(*_directed(device, guess))
        guess = search.fit(guess, _tiers(order))
        if search.misses(guess, 0):
            guess = sieve.fit(guess, order.changes, search.evidence) or search.fit(
                guess, [*_tiers(order), *_LAST_TIERS]
            )
        if attempt < _ATTEMPTS and _ranges(formats) != _ranges(_formats(guess)):
            continue
        if may_be_accumulators:
            guess = _fitting_either_way(guess, search, sieve)
        # The order rests on the triples, which are not among the evidence.
        answer = search.tidied(guess, {name: guess[name] for name in IN_INDEX_ORDER})
        if order.exact and not doubt:
            fitted = fitted_to_long_sums(device, {**IN_INDEX_ORDER, **answer}, order, search.evidence, rng)
            answer, long_sums_fit = without_defaults(fitted or answer), bool(fitted)
            guess = {**IN_INDEX_ORDER, **answer}
        trial, failed = _tested(device, answer, rng)
        if not failed or doubt or not long_sums_fit or search.misses(guess, 0):
            break
        search.add(*failed)
    if not doubt and (failed or answer.get("block", 0) > _CACHE_BLOCK):
        doubt = inconsistency(device, answer["format"], _LONG, rng)
    if not trial.missed_regimes and search.misses(answer, 0):
        trial.doubts.append("some directed inputs give other results")
    trial.doubts += filter(None, (doubt, order.doubt))
    if not long_sums_fit:
        trial.doubts.append("no order was found for sums long enough to outgrow the accumulator")
    elif order.exact:
        trial.remarks.append("no short sum loses a bit, so only what long sums show of the order is known")
    return answer, trial


def _fitting_either_way(guess: Guess, search: KnobSearch[Products], sieve: Sieve) -> Guess:
    """Sums in the format may be accumulators or results. If it can, the profile gives them as both."""
    format, accumulator = _formats(guess)
    if not guess[ROUNDED] or guess["alignment_bits"] or not format.holds(accumulator):
        return guess
    if search.misses(guess, 0) or not search.misses({**guess, ROUNDED: False}, 0):
        return guess
    found = sieve.unrounded(guess, search.evidence)
    # Every other site has knobs of its own, so these only leave the results as they are.
    return {**found, "subnormals": "keep", "overflow": "inf", ROUNDED: True} if found else guess


def _formats(guess: Guess) -> tuple[Format, Format]:
    return guess["format"], arithmetic_of(guess).for_sums.format


def _ranges(formats: tuple[Format, ...]) -> tuple[Format, set[int], int]:
    """What directed inputs depend on. They cover the format's own range, and fp32's is the widest."""
    own = {formats[0].min_exponent, FP32.min_exponent}
    bottom = max(formats[1].min_exponent, FP32.min_exponent)
    return formats[0], {bottom} - own, min(each.mantissa_bits for each in formats)


def _directed(device: Multiplier, guess: Guess) -> Iterator[Products]:
    formats = _formats(guess)
    ladders = experiments.ladders(*formats)
    yield Products.measured(device, *ladders)
    if guess["alignment_bits"]:  # which rounds only between blocks
        yield Products.measured(device, experiments.carried_ties(formats[0]))
        highest = ladders[::2][-3:]
        yield Products.measured(
            device, *(experiments.across_blocks(each, guess["block"]) for each in highest)
        )
    if formats[1].mantissa_bits < formats[0].mantissa_bits:
        yield Products.measured(device, experiments.nearly_round(*formats))
    joining = (experiments.barely_normal(formats[0], each) for each in formats)
    yield Products.measured(device, *(experiments.across_blocks(each, guess["block"]) for each in joining))


def _random(device: Multiplier, format: Format, rng: np.random.Generator, *sizes: int) -> Products:
    return Products.measured(device, experiments.every_regime(rng, format, *sizes))


def _tiers(order: OrderFound) -> list[Tier]:
    def likely(guess: Guess) -> Iterator[Guess]:
        yield from moves.general(guess)
        yield from moves.tensor_core(guess)
        for change in order.changes:
            both_cores = change["alignment_bits"] and guess["alignment_bits"]
            yield {**change, "alignment_bits": guess["alignment_bits"]} if both_cores else change

    def orders_with_products(guess: Guess) -> Iterator[Guess]:
        """A lane or a block rounds its first product, which can pass for `fma=false`."""
        return ({**change, "fma": fma} for change in order.changes for fma in (True, False))

    return [likely, moves.least_exponent, moves.tensor_core_pairs, orders_with_products]


def _tested(device: Multiplier, guess: Guess, rng: np.random.Generator) -> tuple[MatchRate, list[Products]]:
    """Runs fresh operands on the device and on the emulator. Also gives those on which they differ."""
    trial, failed = MatchRate(), []
    for sizes in _TO_TEST_ON:
        products = _random(device, guess["format"], rng, *sizes)
        wrong = differing(products.emulated(guess), products.results[0])
        for regime, part in zip(REGIMES, np.split(wrong, len(REGIMES)), strict=True):
            trial.count(part, regime, products.a.shape[1:], products.b.shape[1:])
        if wrong.any():
            failed.append(products)
    # Random values seldom carry a wide accumulator to the end of its range.
    products = Products.measured(device, experiments.largest_sums(guess["format"], _TO_TEST_ON[-1][0], rng))
    wrong = differing(products.emulated(guess), products.results[0])
    trial.count(wrong, "near_overflow", products.a.shape[1:], products.b.shape[1:])
    if wrong.any():
        failed.append(products)
    return trial, failed
