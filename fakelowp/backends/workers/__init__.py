"""Running a backend in another process, so that its crashes and hangs become findings."""

import signal


def signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")
