"""The block of a unit that does not align: a tree of rounded additions, or one exact sum."""

import math
from functools import partial, reduce
from operator import or_

from fakelowp.kernels import operations
from fakelowp.kernels.emitter import Value, Values
from fakelowp.kernels.rounding import round_to
from fakelowp.kernels.tensor_cores.passes import Passes


def add_block(unit: Passes, first: Value, totals: Values) -> list[Value]:
    core, sums, results = unit.core, unit.core.sums, []
    # A row's two vectors go side by side, since each step waits on the last.
    terms = (unit.tiles.factors(first + k, padded=True) for k in range(core.unrolled))
    pairs = [[(a.beside(a), columns[0].beside(columns[1])) for a in rows] for rows, columns in terms]
    plus, joined = partial(operations.add, rounding=sums), map(Value.beside, totals[::2], totals[1::2])
    for row, (total, *factors) in enumerate(zip(joined, *pairs, strict=True)):
        unit.tiles.seed_randomness(first, 2 * row, 2)
        if core.block_sum == "tree":
            parts = [operations.multiply(a, b, rounding=sums) for a, b in factors]
            while parts[1:]:
                parts = [*map(plus, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
            results.append(plus(total.known(sums.format), parts[0]))
            continue
        parts = [a.widened() * b.widened() for a, b in factors]
        if core.join == "fused":
            results.append(round_to(_exact_sum([total.widened(), *parts]) + 0.0, sums))
        else:
            results.append(plus(total.known(sums.format), round_to(_exact_sum(parts), sums)))
    return [half for result in results for half in result.halves()]


def _exact_sum(terms: Values) -> Value:
    """Rounded to odd in float64, which nearly always holds it."""
    e, total, errors = terms[0].emitter, terms[0], [terms[0].like(0)]
    for term in terms[1:]:
        total, error = operations.two_sum(total, term)
        errors.append(error)

    def carefully(plain: Value, *terms: Value) -> Value:
        """Grows an expansion whose parts do not overlap (Shewchuk, 1997), and adds it up from the top."""
        parts: list[Value] = []
        for term in terms:
            for at, part in enumerate(parts):
                term, parts[at] = operations.two_sum(term, part)
            parts.append(term)
        top, lost = parts.pop(), plain.like(0)
        for part in reversed(parts):
            more, error = operations.two_sum(top, part)
            top, lost = lost.equals(0).select(more, top), lost.equals(0).select(error, lost)
        is_right = top.equals(plain) & lost.equals(0) | ~(abs(plain) < math.inf)  # with its sign of zero
        return is_right.select(plain, operations.to_odd(top, lost))

    inexact = reduce(or_, (error.differs(0) for error in errors)).any()
    return e.branch(
        inexact, lambda: [e.outlined("sum", carefully, [total, *terms])], lambda: [total], rare=True
    )[0]
