"""Runs tasks in this process, in local processes or on a Dask cluster, and outlives lost workers."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Future,
    ProcessPoolExecutor,
    wait,
)
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

from fakelowp.errors import Error
from fakelowp.sweeps.records import Interruption

Task = TypeVar("Task", bound=Callable[[], Any])

_ATTEMPTS = 4
_TASKS_PER_WORKER = 2  # one to run, and one that waits so that the worker does not
_POLL_SECONDS = 2.0
_CONNECT_SECONDS = 15


class Workers(Protocol):
    losses: tuple[type[BaseException], ...]  # what a task's future raises when its worker has died

    def count(self) -> int: ...

    def submit(self, task: Callable[[], Any]) -> "Future[Any]": ...

    def close(self) -> None: ...


@contextmanager
def start_workers(jobs: int, scheduler: str | None, say: Callable[[str], None]) -> Iterator[Workers | None]:
    """None stands for this process."""
    workers = _Cluster(scheduler, say) if scheduler else _Processes(jobs) if jobs > 1 else None
    try:
        yield workers
    finally:
        if workers:
            workers.close()


def spread(tasks: Iterable[Task], workers: Workers | None) -> Iterator[tuple[Task, Any]]:
    """Each task with its result, in any order. Tasks are taken only as workers need them."""
    if workers is None:
        yield from ((task, task()) for task in tasks)
        return
    waiting = iter(tasks)
    running: dict[Future[Any], tuple[Task, int]] = {}
    while True:
        room = max(workers.count(), 1) * _TASKS_PER_WORKER
        while len(running) < room and (task := next(waiting, None)) is not None:
            running[workers.submit(task)] = task, 1
        if not running:
            return
        for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
            task, attempt = running.pop(future)
            try:
                result = future.result()
            except workers.losses:
                if attempt == _ATTEMPTS:
                    raise Error(
                        f"workers were lost {_ATTEMPTS} times while running {task}; if a backend crashes "
                        "them, give it isolate=true, and the crash becomes a finding"
                    ) from None
                running[workers.submit(task)] = task, attempt + 1
            else:
                yield task, result


class _Processes:
    losses: tuple[type[BaseException], ...] = (BrokenExecutor,)

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._context = multiprocessing.get_context("spawn")  # a fork would copy the kernels' threads
        self._lifeline, self._held_end = self._context.Pipe(duplex=False)
        self._pool = self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(self._jobs, self._context, _become_worker, (self._lifeline,))

    def count(self) -> int:
        return self._jobs

    def submit(self, task: Callable[[], Any]) -> "Future[Any]":
        try:
            return self._pool.submit(task)
        except BrokenExecutor:
            self._pool.shutdown()
            self._pool = self._new_pool()
            return self._pool.submit(task)

    def close(self) -> None:
        self._held_end.close()
        self._pool.shutdown()
        self._lifeline.close()


def _become_worker(lifeline: Connection) -> None:
    """Ctrl-C is the sweep's to handle. A worker ends as soon as the sweep does, however that happens."""

    def exit_when_cut() -> None:
        lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("FAKELOWP_THREADS", "1")
    threading.Thread(target=exit_when_cut, daemon=True).start()


class _Cluster:
    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        try:
            from distributed import Client, KilledWorker
        except ImportError:
            raise Error('--scheduler needs Dask: run `pip install "dask[distributed]"`') from None
        for logger in ("distributed", "distributed.client"):  # which log a traceback for what we report
            logging.getLogger(logger).setLevel(logging.CRITICAL)
        self.losses: tuple[type[BaseException], ...] = (KilledWorker, CancelledError)
        self._address, self._say = address, say
        try:
            self._client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise Error(f"cannot reach the Dask scheduler at {address}: {error}") from None
        self._executor = self._client.get_executor(pure=False)
        self._count, self._counted_at = -1, -_POLL_SECONDS

    def count(self) -> int:
        """Workers come and go, as a batch system starts and ends their jobs."""
        if time.monotonic() > self._counted_at + _POLL_SECONDS:
            with self._connected():
                count = len(self._client.nthreads())
            if self._count and not count:
                self._say(f"waiting for a worker to join {self._address}")
            self._count, self._counted_at = count, time.monotonic()
        return self._count

    def submit(self, task: Callable[[], Any]) -> "Future[Any]":
        with self._connected():
            return self._executor.submit(_call, task)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise OSError
            yield
        except OSError:
            raise Interruption(f"lost the connection to the Dask scheduler at {self._address}") from None

    def close(self) -> None:
        self._client.close()


_ONE_AT_A_TIME = threading.Lock()


def _call(task: Callable[[], Any]) -> Any:
    """The threads of a Dask worker share its backends, and a device runs one graph at a time."""
    with _ONE_AT_A_TIME:
        return task()
