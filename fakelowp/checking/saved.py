"""Reads what a device that Python cannot call has saved."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp.backends.answers import Saved, leaves
from fakelowp.comparison import Criterion, parse_criterion
from fakelowp.errors import Error, unknown
from fakelowp.files import decode_text, read_bytes
from fakelowp.frontends.feeds import as_array
from fakelowp.frontends.tensor_files import MAX_FILE_BYTES, UNNAMED, read_tensors
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.profiles.formats import format_of

SUFFIXES = (".pb", ".npy", ".hex")


def saved_for(graph: Graph, actual: Any, criterion: str | Criterion | None = None) -> Saved:
    """Every output must be there. Any other tensor that a node makes may be."""
    if isinstance(actual, str | os.PathLike):
        actual = read_results(Path(actual), graph)
    elif not isinstance(actual, Mapping):
        actual = {UNNAMED.format(at): each for at, each in enumerate(leaves(actual))}
    positions = {UNNAMED.format(at): name for at, name in enumerate(graph.outputs)}
    tensors = {}
    for key, value in actual.items():
        name = positions.get(key, key)
        if name in graph.producers or name in graph.outputs:
            tensors[name] = as_array(value, f"the saved {name!r}")
        elif name not in graph.inputs and name not in graph.constants:
            raise unknown("tensor", name, [*graph.outputs, *graph.producers], "the saved results")
    if missing := [name for name in graph.outputs if name not in tensors]:
        raise Error(f"the saved results lack the output {', '.join(map(repr, missing))}")
    # A device's own type lowers the bar only where the user has named what it claims.
    profile = parse_criterion(criterion).profile if criterion else None
    is_claimed = profile and any(format_of(array.dtype) == profile.format for array in tensors.values())
    return Saved(tensors, profile.format if profile and is_claimed else None)


def result_files(folder: Path, position: int) -> list[Path]:
    return [path for suffix in SUFFIXES if (path := folder / f"actual_{position}{suffix}").exists()]


def read_results(path: Path, graph: Graph) -> Tensors:
    """A file of tensors, or a folder. If that has files named `actual_N`, they are the outputs."""
    found = [result_files(path, at) for at in range(len(graph.outputs))]
    if path.suffix == ".hex":
        found = [[path]]
    if not any(found):
        return read_tensors(path)
    results = {}
    for name, files in zip(graph.outputs, found, strict=False):
        if len(files) > 1:
            raise Error(f"{files[0]} and {files[1].name} are both there; keep one")
        if files:
            results[name] = read_result(files[0], graph.types[name])
    return results


def read_result(path: Path, like: TensorType) -> np.ndarray:
    if path.suffix != ".hex":
        return next(iter(read_tensors(path).values()))
    shape = [size if isinstance(size, int) else -1 for size in like.shape or ()]
    if like.shape is None or like.dtype is None or shape.count(-1) > 1:
        raise Error(f"{path} has no shape or type of its own, and the model gives none; use .npy or .pb")
    text = re.sub(r"(//|#).*", "", decode_text(read_bytes(path, MAX_FILE_BYTES)))
    try:
        words = [int(word, 16) for word in text.replace(",", " ").split()]
        return np.array(words, f"u{like.dtype.itemsize}").view(like.dtype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise Error(
            f"{path} does not hold the bits of {like.dtype}{list(like.shape or ())}: {error}"
        ) from None
