"""A failed comparison as text."""

from collections.abc import Sequence

import numpy as np

from fakelowp.comparison.tensor import TensorComparison
from fakelowp.comparison.ulps import holds
from fakelowp.profiles.formats import format_of

WORST_ELEMENTS = 8
WORST_ROWS = 8

# Each bin holds the distances above the edge before it, up to its own.
_EDGES = (0, 1, 2, 4, 16, 256, np.finfo(np.float64).max, np.inf)
ULP_BINS = ("0", "1", "2", "3-4", "5-16", "17-256", ">256", "NaN or inf")


def ulp_counts(tensor: TensorComparison) -> np.ndarray:
    """How many elements fall in each of ULP_BINS."""
    return np.bincount(np.searchsorted(_EDGES, tensor.ulps), minlength=len(_EDGES))


def unit(tensor: TensorComparison) -> str:
    return f"{tensor.format} ULP" if tensor.format else "units"


def count_text(count: float) -> str:
    return f"{count:,.0f}" if count < 1e15 else f"{count:.3g}"


def headline(tensor: TensorComparison) -> str:
    if not tensor.comparable:
        return tensor.problem
    count, size = int(tensor.failed.sum()), tensor.failed.size
    verb = "lie outside the bound" if tensor.interval else "differ"
    counted = f"{count:,} of {size:,} elements {verb} ({count / max(size, 1):.2%})"
    if tensor.interval and (excess := tensor.interval.excess):
        counted = excess if tensor.interval.is_likely else f"{counted}; {excess}"
    return f"{tensor.problem}; {counted}" if tensor.problem else counted


def assurance(undecided: int, size: int, absolute: float, relative: float) -> str:
    margin = (
        f"An error of up to {absolute:.3g} absolute, {relative:.3g} relative," if absolute else "No error"
    )
    return f"{undecided:,} of {size:,} elements undecided. {margin} could have slipped by."


def details(tensor: TensorComparison) -> list[str]:
    if not tensor.comparable or not tensor.failed.any():
        return []
    counts = zip(ULP_BINS, ulp_counts(tensor), strict=True)
    return [
        f"{tensor.actual.dtype}{list(tensor.actual.shape)}",
        *_largest(tensor),
        "worst elements:",
        *_worst_elements(tensor),
        *_worst_rows(tensor),
        "ULP histogram: " + ", ".join(f"{name}: {count:,}" for name, count in counts if count),
        *_non_finite(tensor),
    ]


def _largest(tensor: TensorComparison) -> list[str]:
    finite = np.isfinite(tensor.ulps)
    lines = []
    if finite.any():
        ulps, absolute, relative = (
            each[finite].max() for each in (tensor.ulps, tensor.absolute, tensor.relative)
        )
        lines.append(
            f"largest error{'' if finite.all() else ' among finite values'}: "
            f"{count_text(ulps)} {unit(tensor)}, {absolute:.4g} absolute, {relative:.4g} relative"
        )
    if not finite.all():
        lines.append(f"NaN or infinity on one side only: {np.count_nonzero(~finite):,} elements")
    return lines


def _worst_elements(tensor: TensorComparison) -> list[str]:
    rows = [["index", "actual", "bits", "expected", "bits", "ULP"] + ["allowed"] * bool(tensor.interval)]
    for flat in tensor.worst[:WORST_ELEMENTS]:
        index = np.unravel_index(flat, tensor.actual.shape)
        row = [
            str(list(map(int, index))),
            *_value_and_bits(tensor, tensor.actual[index]),
            *_value_and_bits(tensor, tensor.expected[index]),
            count_text(tensor.ulps[flat]),
        ]
        if tensor.interval:
            row.append(f"{tensor.interval.lower[index]:.9g} to {tensor.interval.upper[index]:.9g}")
        rows.append(row)
    return _columns(rows)


def _value_and_bits(tensor: TensorComparison, element: np.ndarray) -> tuple[str, str]:
    """The bits are those of the counted format, if the value is one of its own."""
    stored = np.array(element)
    text = str(element)
    if format_of(stored.dtype):
        text = repr(float(stored)) if stored.itemsize == 8 else f"{float(stored):.9g}"
        with np.errstate(all="ignore"):
            if tensor.format and tensor.format.dtype and holds(tensor.format, stored.astype(np.float64)):
                stored = stored.astype(tensor.format.dtype)
    return text, f"0x{int(stored.view(f'u{stored.itemsize}')):0{2 * stored.itemsize}x}"


def _worst_rows(tensor: TensorComparison) -> list[str]:
    shape = tensor.actual.shape
    if len(shape) < 2:
        return []
    failed, ulps, absolute, relative = (
        each.reshape(-1, shape[-1]) for each in (tensor.failed, tensor.ulps, tensor.absolute, tensor.relative)
    )
    failing = np.flatnonzero(failed.any(axis=1))
    worst = failing[np.argsort(-ulps[failing].max(axis=1), kind="stable")[:WORST_ROWS]]
    rows = [["row", "failing", "ULP", "absolute", "relative"]]
    for row in np.sort(worst):
        index = ", ".join(map(str, np.unravel_index(row, shape[:-1])))
        figures = f"{failed[row].sum():,}", count_text(ulps[row].max())
        rows.append([f"[{index}, :]", *figures, f"{absolute[row].max():.4g}", f"{relative[row].max():.4g}"])
    shown = f"; the worst {len(worst)}" if len(worst) < len(failing) else ""
    return [f"row-wise maxima ({len(failing):,} of {len(failed):,} rows fail{shown}):", *_columns(rows)]


def _non_finite(tensor: TensorComparison) -> list[str]:
    counts = (
        f"{name}: {test(tensor.values[0]).sum():,} actual, {test(tensor.values[1]).sum():,} expected"
        for name, test in (("NaN", np.isnan), ("infinity", np.isinf))
    )
    return ["; ".join(counts)] if tensor.format else []


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.rjust, row, widths)) for row in rows]
