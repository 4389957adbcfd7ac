"""Standard output and error that may be full, closed or a broken pipe."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any


class OutputLost(BaseException):
    """Not an Exception, which click, rich and a check of a backend would each take for a finding."""


class _Guarded:
    """A stream whose failure to write ends the command, or is ignored if it is not `essential`."""

    def __init__(self, stream: Any, essential: bool) -> None:
        self._stream, self._essential = stream, essential

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stream, name)
        return _Guarded(value, self._essential) if name == "buffer" else value

    def write(self, text: Any) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would flush what is left as it exits, fail again, and change the status to 120.
            with suppress(OSError), open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self._stream.fileno())
            if self._essential:
                raise OutputLost from error


@contextmanager
def guarded_streams(status: int) -> Iterator[None]:
    """Exits with `status` if standard output cannot be written."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not end a command
        sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stderr(_Guarded(sys.stderr or io.StringIO(), essential=False)):
        try:
            if sys.stdout is None:
                raise OutputLost from OSError(errno.EBADF, "it is closed")
            with redirect_stdout(_Guarded(sys.stdout, essential=True)):
                try:
                    yield
                finally:
                    sys.stdout.flush()
        except OutputLost as lost:
            if not isinstance(cause := lost.__cause__, BrokenPipeError):  # as after `| head`
                reason = getattr(cause, "strerror", None) or cause
                print(f"fakelowp: cannot write to standard output: {reason}", file=sys.stderr)
            sys.exit(status)
