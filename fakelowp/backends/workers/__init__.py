"""Running a backend in another process, so that its crashes and hangs become findings."""

import signal


class Caveat(UserWarning):
    """A warning that the user must see, though the rest of what a worker prints is not shown."""


def signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")
