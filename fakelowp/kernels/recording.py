"""Records a run as a list of launches on fixed buffers, which a later run with the same shapes can repeat.

While a recording is open, all that touches the data must pass through here: kernels are `added`, NumPy's
work is `repeated`, and values that Python looks at are `guarded`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Stale(Exception):
    """The run differs from the recorded one in more than its data."""


@dataclass
class Recording:
    room: int  # the most bytes of buffers that it may keep
    size: int = 0
    actions: list[Callable[[], object]] = field(default_factory=list)


_open: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording(target: Recording | None) -> Iterator[None]:
    token = _open.set(target)
    try:
        yield
    finally:
        _open.reset(token)


def add(action: Callable[[], object]) -> None:
    if target := _open.get():
        target.actions.append(action)


def count(size: int) -> None:
    """Notes a new buffer. A recording that has no room for it is abandoned, and lets go of the others."""
    if target := _open.get():
        target.size += size
        if target.size > target.room:
            target.actions.clear()
            _open.set(None)


def guarded(array: np.ndarray) -> np.ndarray:
    """The recording holds only while the array has these values."""
    if _open.get():
        expected = array.tobytes()

        def compare() -> None:
            if array.tobytes() != expected:
                raise Stale

        add(compare)
        count(len(expected))
    return array


def repeated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a pure function that gives an array or several, each either new or a view of an argument."""
    if not _open.get():
        return function(*arguments)
    with recording(None):
        results = function(*arguments)
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    olds = _listed(results)
    new = [at for at, old in enumerate(olds) if old.flags.writeable and not _overlaps(old, arrays)]
    if len(new) < len(olds):  # a view follows its source by itself, unless the other arguments move it
        for array in arrays:
            if not _overlaps(array, olds):
                guarded(array)

    def again() -> None:
        fresh = _listed(function(*arguments))
        for at in new:
            if fresh[at].shape != olds[at].shape:
                raise Stale
            olds[at][...] = fresh[at]

    if new:
        add(again)
        count(sum(olds[at].nbytes for at in new))
    return results


def _listed(results: Any) -> Sequence[np.ndarray]:
    return [results] if isinstance(results, np.ndarray) else results


def _overlaps(array: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    return any(np.may_share_memory(array, other) for other in others)
