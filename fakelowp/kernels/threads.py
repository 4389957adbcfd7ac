"""Spreads a kernel's independent items over threads. No result depends on the split."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

from fakelowp.errors import Error
from fakelowp.float_flags import default_flags

_WORTH_A_THREAD = 2**21  # operations
_LEAST_PIECE = 2**19
_PIECES_PER_THREAD = 3  # of the work that is left
_MAX_THREADS = 1024
_ALIGNMENT = 64  # long pieces start on a whole vector

Work = Callable[[int, int], None]  # runs the items from a start to a stop


def thread_count() -> int:
    text = os.environ.get("FAKELOWP_THREADS", "").strip()
    if not text:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
        raise Error(f"FAKELOWP_THREADS must be a whole number from 1 to {_MAX_THREADS}, not {text!r}")
    return int(text)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="fakelowp")


def worth_threads(count: int, cost: int) -> bool:
    return thread_count() > 1 and count * cost >= 2 * _WORTH_A_THREAD


def in_parallel(work: Work, count: int, cost: int) -> None:
    threads = min(thread_count(), count, count * cost // _WORTH_A_THREAD)
    if threads <= 1:
        work(0, count)
        return
    pieces = iter(_pieces(count, cost, threads))

    @default_flags  # a thread inherits the flags of the one that started it
    def drain() -> None:
        for start, stop in pieces:
            work(start, stop)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:  # the arrays must outlive every thread, even after Ctrl-C
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@lru_cache(maxsize=256)
def _pieces(count: int, cost: int, threads: int) -> list[tuple[int, int]]:
    """Threads take these as they come free. They shrink, so that all finish together."""
    least, pieces, start = _LEAST_PIECE // cost + 1, [], 0
    while start < count:
        size = max((count - start) // (_PIECES_PER_THREAD * threads), least)
        size += -size % _ALIGNMENT if size > _ALIGNMENT**2 else 0
        pieces.append((start, min(start + size, count)))
        start += size
    return pieces
