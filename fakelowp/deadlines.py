"""Keeps fakelowp's own time, such as imports and compilation, off a Hypothesis test's deadline."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LABEL = "fakelowp"
_state = threading.local()


def hypothesis_context() -> Any:
    """The context of the Hypothesis example that is running, or None. Never imports Hypothesis."""
    control = sys.modules.get("hypothesis.control")
    return control.current_build_context() if control and control.currently_in_test_context() else None


@contextmanager
def outside_deadline() -> Iterator[None]:
    context = hypothesis_context()
    if context is None or getattr(_state, "timing", False):
        yield
        return
    _state.timing, start = True, time.perf_counter()
    try:
        yield
    finally:
        _state.timing = False
        # Hypothesis takes the time spent drawing off the deadline. The entry is withdrawn when the
        # example ends, before the health check on slow drawing reads it.
        times = context.data.draw_times
        if _LABEL not in times:
            context.tasks.append(lambda: times.pop(_LABEL))
        times[_LABEL] = times.get(_LABEL, 0.0) + time.perf_counter() - start
