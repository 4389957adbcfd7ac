"""Everything that fakelowp raises on purpose."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path


class Error(Exception):
    """Bad input or usage. The command line prints the message alone and exits with status 2."""


class Unsupported(Error):
    """A backend cannot run this operator, attribute, type or shape."""

    remedy = ""  # to be added to the message where the user can name a fallback


class BackendFailure(Error):
    """A backend accepted a graph and then failed. In a check or a sweep this is a finding."""

    kind = "failed to run"

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


class CompileFailure(BackendFailure):
    kind = "failed to compile"


class Crash(BackendFailure):
    kind = "crashed"


class Hang(BackendFailure):
    kind = "hung"


class Mismatch(AssertionError):
    """Two backends disagree. `dump` is the folder that replays it."""

    def __init__(self, message: str, dump: Path | None = None) -> None:
        super().__init__(message)
        self.dump = dump


def _is_slip(typed: str, meant: str) -> bool:
    """Whether it is cut short, or wrong in one place; in a long name, in one place of every seven."""
    unmatched = round((1 - SequenceMatcher(None, typed, meant).ratio()) * (len(typed) + len(meant)))
    return meant.startswith(typed) or unmatched <= max(2, 2 * len(meant) // 7)


def unknown(kind: str, name: str, choices: Iterable[str], where: str = "", otherwise: str = "") -> Error:
    """An error that suggests the nearest of `choices` for `name`, or lists them and ends in `otherwise`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    typed = str(name).lower()
    nearest = [each for each in get_close_matches(typed, by_lower_case, cutoff=0.5) if _is_slip(typed, each)]
    message = f"unknown {kind} {name!r}{f' in {where}' if where else ''}"
    if nearest:
        return Error(f"{message}; did you mean {by_lower_case[nearest[0]]!r}?")
    names = sorted(by_lower_case.values())
    listed = ", ".join(names if len(names) <= 32 else [*names[:16], "..."])
    return Error(f"{message}; choose from {listed}{otherwise}" if names else message)
