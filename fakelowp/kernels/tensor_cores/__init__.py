"""The product of a matrix unit, block by block. docs/arithmetic.md defines the stages.

Aligned blocks are exact in float64. Those of ordinary sizes take quicker forms that give the same bits.
"""

from functools import partial
from itertools import chain

import numpy as np

from fakelowp.kernels.emitter import Emitter, Value
from fakelowp.kernels.packing import Packed
from fakelowp.kernels.products import dtype_for
from fakelowp.kernels.tensor_cores import aligned, in_int32, unaligned
from fakelowp.kernels.tensor_cores.passes import Core, Passes
from fakelowp.kernels.tiles import Layout, Tiles, run_tiles
from fakelowp.profiles import Arithmetic

_BELOW_ANY_PRODUCT = 2.0**-600


def run_tensor_core(
    arithmetic: Arithmetic,
    left: np.ndarray,
    term_rank: int,
    right: Packed,
    start: np.ndarray | None,
    seed: int,
    terms: int | None = None,
) -> np.ndarray:
    """`terms` is needed where block scales follow them."""
    a, bits, sums = arithmetic, arithmetic.alignment_bits, arithmetic.for_sums
    stages, scaling = (a.core_products, a.alignment, a.groups, a.join), a.block_scaling
    room = 2 ** max((19 if a.alignment == "nearest_away" else 29) - bits, -1)  # terms, before a count is full
    in_float32 = room >= 1 and all(each.mantissa_bits <= 10 for each in a.factor_formats)
    core = Core(
        a.factor_formats,
        sums,
        a.kept_bits,
        *stages,
        "aligned" if bits else a.block_sum,
        a.block if not bits or a.groups == "sixteens" else 0,
        scaling.recipe if scaling else "",
        in_float32,
        in_float32 and a.block <= room and in_int32.suits(a),
    )
    powers = [2.0**bits, 2.0 ** (a.join_bits or bits), max(2.0**a.min_exponent, _BELOW_ANY_PRODUCT)]
    terms, span = right.panels.shape[-2] if terms is None else terms, scaling.size if scaling else 1
    arguments = (terms, a.block, int(room), a.fidelity, span, np.array(powers))
    rows = 3 if bits and a.groups != "sixteens" else 2
    return run_tiles(
        _generate, (core,), arguments, rows, left, term_rank, right, start, dtype_for(sums.format), seed
    )


def _generate(e: Emitter, layout: Layout, core: Core) -> None:
    tiles = Tiles(e, layout, core.operands, core.sums)
    unit = Passes(e, tiles, core)
    tiles.for_each(lambda start: e.loop(0, unit.terms, partial(_add_block, unit), start, step=unit.block))


def _add_block(unit: Passes, first: Value, *totals: Value) -> list[Value]:
    core = unit.core
    if core.block_sum != "aligned":
        return unaligned.add_block(unit, first, totals)
    if core.groups == "sixteens":
        return aligned.add_sixteens(unit, first, totals)

    def in_float64() -> list[Value]:
        return aligned.add_block(unit, first, totals, unit.largest_powers(first, wide=True))

    if not core.in_float32:
        return in_float64()
    largest = unit.largest_powers(first, wide=False)
    if core.in_int32:
        return in_int32.add_block(unit, first, totals, largest, in_float64)
    in_float32 = partial(aligned.add_block, unit, first, totals, largest)
    return unit.e.branch(unit.is_extreme(first, [*chain(*largest)]), in_float64, in_float32, rare=True)
