"""Keeps fakelowp's own time, such as imports and compilation, off a Hypothesis test's deadline."""

import itertools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, wraps
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_calls = itertools.count()


def hypothesis_context() -> Any:
    """The context of the Hypothesis example that is running, or None. Never imports Hypothesis."""
    control = sys.modules.get("hypothesis.control")
    return control.current_build_context() if control and control.currently_in_test_context() else None


def outside_deadline(function: Function) -> Function:
    """Hypothesis takes the time spent drawing off the deadline, so the function runs inside a draw."""

    @wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        context = hypothesis_context()
        if context is None or context.data.depth > 0:
            return function(*arguments, **options)
        from hypothesis import control, strategies

        outcome: Future[Any] = Future()  # an exception would get a note about the draw

        def call(_: None) -> None:
            try:
                outcome.set_result(function(*arguments, **options))
            except Exception as error:
                outcome.set_exception(error)

        draw = partial(context.data.draw, observe_as=f"fakelowp:{next(_calls)}")
        draw(strategies.none().map(call))
        # An instant draw of the same name replaces it before the health check on slow drawing looks.
        control.cleanup(lambda: context.data.frozen or draw(strategies.none()))
        return outcome.result()

    return wrapped  # type: ignore[return-value]
