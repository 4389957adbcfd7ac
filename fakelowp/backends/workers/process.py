"""A long-lived worker process that is started again after it crashes or hangs."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fakelowp.backends.workers import Caveat, channel, signal_name
from fakelowp.errors import BackendFailure, CompileFailure, Crash, Error, Hang, Unsupported

# Importing a framework is not the backend's work, so a short timeout does not apply to it.
_START_TIMEOUT = 300.0
_STDERR_BYTES = 64 * 2**10
_ERRORS = {kind.__name__: kind for kind in (Unsupported, CompileFailure, Crash, Hang, BackendFailure, Error)}


class _Process:
    def __init__(self, python: Sequence[str], script: Path, environment: Mapping[str, str], cwd: str) -> None:
        self.owner = os.getpid()
        self.channel, theirs = socket.socketpair()
        lifeline, held = os.pipe()
        with ExitStack() as files, theirs, open(lifeline, "rb"):
            files.enter_context(self.channel)
            files.callback(os.close, held)
            # TemporaryFile ignores the mode "a", without which a write after a truncation leaves NUL bytes.
            with tempfile.NamedTemporaryFile() as log:
                self.log = files.enter_context(open(log.name, "a+b", buffering=0))
            self.child = subprocess.Popen(
                [*python, "-u", channel.__file__, str(theirs.fileno()), str(lifeline), script],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=(theirs.fileno(), lifeline),
                env=environment,
                cwd=cwd if os.path.isdir(cwd) else None,
                process_group=0,  # so that the compilers it starts can be ended with it
            )
            self.close = weakref.finalize(self, _end, self.child, self.owner, files.pop_all())
        _PROCESSES.add(self)

    def stderr(self) -> str:
        """The end of what the worker has printed during this request."""
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - _STDERR_BYTES, 0))
        return self.log.read().decode(errors="replace")

    def wait(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(timeout=2)
        return self.child.returncode


def _end(child: "subprocess.Popen[bytes]", owner: int, files: ExitStack) -> None:
    if os.getpid() == owner:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    files.close()


def _disown_workers() -> None:
    for process in list(_PROCESSES):
        process.close()


_PROCESSES: "weakref.WeakSet[_Process]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_workers)


class Worker:
    """Calls the functions of `script` in another interpreter. Each new process gets `start` first."""

    def __init__(
        self,
        name: str,
        python: Sequence[str],
        script: Path,
        timeout: float,
        environment: Mapping[str, str],
    ) -> None:
        self.name, self.timeout = name, timeout
        self._command = python, script, {**os.environ, **environment}, os.getcwd()
        self._start_arguments: tuple[Any, ...] = ()
        self._process: _Process | None = None
        self._deferred: list[tuple[str, Sequence[Any]]] = []
        self._in_request = False
        self.lock = threading.RLock()

    def start(self, *arguments: Any) -> Any:
        self._start_arguments = arguments
        try:
            self._process = _Process(*self._command)
        except OSError as error:
            raise Error(f"cannot start {self._command[0][0]} for {self.name}: {error.strerror}") from None
        try:
            return self._request(self._process, "start", arguments, max(self.timeout, _START_TIMEOUT))
        except BackendFailure as failure:
            self._process.close()
            # No graph is to blame, so this is not a finding.
            cause = next((line for line in reversed(failure.stderr.splitlines()) if line.strip()), "")
            raise Error(
                f"{failure}" + (f": {cause}" if isinstance(failure, Crash) and cause else "")
            ) from None
        except Error:
            self._process.close()
            raise

    def call(self, function: str, *arguments: Any) -> Any:
        with self.lock:
            if not self._is_alive:
                self.start(*self._start_arguments)
            assert self._process
            result = self._request(self._process, function, arguments, self.timeout)
            self._catch_up()
            return result

    def call_when_idle(self, function: str, *arguments: Any) -> None:
        """For a finaliser, which may run in the middle of a request. It never waits, starts or raises."""
        self._deferred.append((function, arguments))
        if self.lock.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self.lock.release()

    @property
    def _is_alive(self) -> bool:
        process = self._process
        return bool(process and process.owner == os.getpid() and process.child.poll() is None)

    def _catch_up(self) -> None:
        while self._deferred and self._process and self._is_alive and not self._in_request:
            with suppress(Error):
                self._request(self._process, *self._deferred.pop(), self.timeout)

    def _request(self, process: _Process, function: str, arguments: Sequence[Any], timeout: float) -> Any:
        self._in_request = True
        try:
            return self._exchange(process, function, arguments, timeout)
        finally:
            self._in_request = False

    def _exchange(self, process: _Process, function: str, arguments: Sequence[Any], timeout: float) -> Any:
        process.log.truncate(0)
        process.channel.settimeout(timeout)
        try:
            channel.send(process.channel, (function, arguments))
            reply = channel.receive(process.channel)
        except (EOFError, OSError) as error:
            failure = self._post_mortem(process, function, isinstance(error, TimeoutError))
            process.close()
            raise failure from None
        except BaseException:
            process.close()  # its late answer would be taken for that of the next request
            raise
        if "result" in reply:
            for caveat in reply["caveats"]:
                warnings.warn(caveat, Caveat, stacklevel=1)
            return reply["result"]
        kind = next((_ERRORS[name] for name in reply["kinds"] if name in _ERRORS), None)
        if kind and not issubclass(kind, BackendFailure):
            raise kind(reply["message"])
        message = reply["message"] if kind else f"{self.name} raised {reply['kinds'][0]}: {reply['message']}"
        raise (kind or (CompileFailure if function.startswith("compile") else BackendFailure))(
            message, reply["stderr"] or process.stderr()
        )

    def _post_mortem(self, process: _Process, function: str, timed_out: bool) -> BackendFailure:
        if timed_out and process.child.poll() is None:
            process.child.send_signal(signal.SIGUSR1)
            process.wait()
            seconds = process.channel.gettimeout()
            return Hang(f"{self.name} gave no answer to `{function}` in {seconds:g} s", process.stderr())
        status = process.wait()
        if status is None:
            end = "closed its connection"
        elif status < 0:
            end = f"was killed by {signal_name(-status)}"
        else:
            end = f"exited with status {status}"
        return Crash(f"{self.name} {end} during `{function}`", process.stderr())
