"""Where and how an output is wrong, when no arithmetic accounts for it."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

from fakelowp.comparison.tensor import as_float64, identical
from fakelowp.comparison.ulps import steps_between
from fakelowp.explaining.evidence import Program, Run
from fakelowp.printing import one_line
from fakelowp.profiles import Format
from fakelowp.profiles.formats import format_of

_NOISE_ULPS = 4
_FARTHEST_SHIFT = 16
_CONVINCING = 4  # the fewest elements that make a regularity worth naming


def describe(runs: Sequence[Run], program: Program, format: Format, always: bool = True) -> list[str]:
    """One phrase for each regularity. `program` gives the right outputs; `runs[0]` is the failing case.

    With `always`, it also says so of an output that shows none.
    """
    independent = [runs[0], *(run for run in runs[1:] if not _resembles(run, runs[0]))]
    pairs = [(run.outputs, computed) for run in independent if (computed := program(run.feeds)) is not None]
    if not pairs:
        return []
    phrases = []
    for name, first in pairs[0][1].items():
        shape = pairs[0][0][name].shape
        if shape != first.shape:
            transposed = ", as if transposed" if sorted(shape) == sorted(first.shape) else ""
            phrases.append(f"{name} has the shape {list(shape)}, not {list(first.shape)}{transposed}")
            continue
        kept = [pair for pair in pairs if pair[0][name].shape == pair[1][name].shape == shape]
        got, right = (
            np.stack([as_float64(pair[side][name]).reshape(shape) for pair in kept]) for side in (0, 1)
        )
        with np.errstate(all="ignore"):
            phrases += [f"{name} {phrase}" for phrase in _regularities(got, right, format, always)]
    return list(map(one_line, phrases))


def _resembles(run: Run, case: Run) -> bool:
    """A slight disturbance of the failing case would only repeat its errors, and so fake a pattern."""
    kept = [
        np.abs(as_float64(run.feeds[name])) == np.abs(as_float64(array))
        for name, array in case.feeds.items()
        if format_of(array.dtype)
    ]
    return 2 * sum(map(np.count_nonzero, kept)) >= sum(each.size for each in kept) > 0


def _regularities(got: np.ndarray, right: np.ndarray, format: Format, always: bool) -> Iterator[str]:
    """The first axis counts runs."""
    differs = ~identical(got, right)
    if not differs.any():
        return
    # A device that also sums in an order of its own would blur the pattern with its last bits.
    gross = differs & ~_close(got, right, format)
    wrong = gross if gross.any() else differs
    if gross.any() and (moved := _moved(got, right, format)):
        yield moved
        return
    found = [*_places(wrong), *_values(got[wrong], right[wrong], right[~differs], format)]
    if found and (wrong != differs).any():
        found[-1] += f" (leaving aside errors of up to {_NOISE_ULPS} ULP)"
    if len(wrong) > _CONVINCING and not differs[1:].any():
        found.append(f"is right on all {len(wrong) - 1} unlike inputs, so it takes these particular values")
    if always and not found:
        others = [bool(run.any()) for run in differs[1:]]
        elsewhere = f", and on {sum(others)} of {len(others)} unlike inputs" if len(others) else ""
        scattered = f"{differs[0].sum():,} of {differs[0].size:,} scattered elements"
        found = [f"is wrong in {'every element' if differs[0].all() else scattered}{elsewhere}"]
    yield from found


def _close(got: np.ndarray, right: np.ndarray, format: Format) -> np.ndarray:
    return identical(got, right) | (steps_between(got, right, format) <= _NOISE_ULPS)


def _axis_name(axis: int, rank: int) -> str:
    """What one index along the axis is called."""
    if rank == 1:
        return "element"
    names = {rank - 1: "column", rank - 2: "row"} | ({1: "channel"} if rank > 3 else {})
    return names.get(axis, "batch item" if axis == 0 else f"slice (along axis {axis})")


def _moved(got: np.ndarray, right: np.ndarray, format: Format) -> str:
    """The right values in the wrong places."""
    rank = got.ndim - 1

    def same(first: np.ndarray, second: np.ndarray) -> bool:
        varied = len(np.unique(second[np.isfinite(second)])) >= _CONVINCING
        return varied and _close(first, second, format).mean() >= 0.98

    if same(got, right):
        return ""
    for first, second in combinations(range(1, got.ndim), 2):
        if same(got, np.swapaxes(right, first, second).reshape(got.shape)):
            return f"is transposed: axes {first - 1} and {second - 1} are swapped"
    for order in permutations(range(rank) if rank in (3, 4) else ()):
        if order and same(got, right.transpose(0, *(axis + 1 for axis in order)).reshape(got.shape)):
            return f"is transposed: its axes are laid out in the order {list(order)}"
    views = [(f"{_axis_name(axis, rank)}s", got, right, axis + 1) for axis in range(rank)]
    views.append(("elements", got.reshape(len(got), -1), right.reshape(len(got), -1), 1))
    for unit, *arrays, axis in views:
        ours, theirs = (np.moveaxis(array, axis, 0) for array in arrays)
        if same(ours, theirs[::-1]):
            return f"has its {unit} in reverse order"
        for step in range(1, min(len(ours) // 2, _FARTHEST_SHIFT) + 1):
            for direction, (late, early) in (("end", (ours, theirs)), ("start", (theirs, ours))):
                if same(late[step:], early[:-step]):
                    return f"has its {unit} shifted by {step} toward the {direction}"
    return ""


def _places(wrong: np.ndarray) -> Iterator[str]:
    rank = wrong.ndim - 1
    for axis, size in enumerate(wrong.shape[1:]):
        hit = np.flatnonzero(np.moveaxis(wrong, axis + 1, 0).reshape(size, -1).any(axis=1))
        # So few errors would also be confined by chance.
        if len(hit) == size or (len(hit) / size) ** wrong.sum() * size > 0.05:
            continue
        name = _axis_name(axis, rank)
        several = f"{name}s" if " (" not in name else name.replace(" (", "s (")
        if len(hit) == 1:
            yield f"is wrong only in {name} {hit[0]}{', the last' * int(hit[0] == size - 1)} of {size}"
        elif hit[0] == size - len(hit):
            yield f"is wrong only in the last {len(hit)} of {size} {several}"
        elif hit[-1] == len(hit) - 1:
            yield f"is wrong only in the first {len(hit)} of {size} {several}"
        elif hit[-1] - hit[0] + 1 == len(hit):
            yield f"is wrong only in {several} {hit[0]} to {hit[-1]} of {size}"
        elif len(hit) > 2 and len(steps := np.unique(np.diff(hit))) == 1:
            yield f"is wrong only in one of every {steps[0]} {several}, from {hit[0]} on"
        elif set(hit) == {0, size - 1}:
            yield f"is wrong only in the first and the last of {size} {several}"


def _values(got: np.ndarray, right: np.ndarray, spared: np.ndarray, format: Format) -> Iterator[str]:
    """`got` and `right` are the wrong elements, and `spared` the values that came out right."""
    if (got == right).all():
        yield "differs only in the sign of zero"
        return
    for test, word in ((np.isnan, "NaN"), (np.isinf, "infinite"), (np.logical_not, "zero")):
        if test(got).all():
            yield f"is {word} wherever it is wrong"
    if np.isnan(right).all():
        yield "is wrong only where it should be NaN"
    finite = np.isfinite(got) & np.isfinite(right) & (np.abs(right) >= format.smallest_normal)
    ratios = got[finite] / right[finite]
    if len(np.unique(right[finite])) >= _CONVINCING and (factor := np.median(ratios)):
        tolerance = _NOISE_ULPS * 2.0**-format.mantissa_bits
        if abs(factor - 1) > 2 * tolerance and np.mean(np.abs(ratios / factor - 1) <= tolerance) >= 0.95:
            yield "has the wrong sign" if factor == -1 else f"is {factor:.4g} times what it should be"
    magnitude = np.fmax(np.abs(got), np.abs(right))
    for chosen, rest, phrase in (
        (magnitude >= format.largest / 4, np.abs(spared) < format.largest / 4, "near overflow"),
        (magnitude < 4 * format.smallest_normal, np.abs(spared) >= format.smallest_normal, "near underflow"),
    ):
        if chosen.all() and rest.any():
            yield f"is wrong only {phrase}"
    if len(right) >= 3 * _CONVINCING:
        for sign, word in ((-1, "negative"), (1, "positive")):
            if (np.sign(right) == sign).all() and (np.sign(spared) == -sign).any():
                yield f"is wrong only where it should be {word}"
    if _close(got, right, format).all():
        yield f"is never off by more than {steps_between(got, right, format).max():.0f} ULP"
