"""Loading a library: a shared object, or a Python file that registers its definitions."""

import runpy
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from fakelowp.errors import Error, unknown
from fakelowp.files import user_path
from fakelowp.float_flags import process_flags
from fakelowp.graph.custom import CUSTOM_OPERATORS, LIBRARY_PATHS
from fakelowp.library.native import register_shared_object
from fakelowp.library.operator import LibraryOperator
from fakelowp.library.registration import unregister


@dataclass(frozen=True)
class Library:
    """What one file registered. Each operator is also an attribute."""

    path: Path
    operators: Mapping[str, LibraryOperator]
    backends: tuple[str, ...]

    def __getattr__(self, name: str) -> LibraryOperator:
        operators = vars(self).get("operators", {})
        if name not in operators:
            raise AttributeError(str(unknown("operator", name, operators, str(vars(self).get("path")))))
        return operators[name]


LOADED: dict[Path, Library] = {}


@process_flags
def load(path: str | PathLike[str]) -> Library:
    """Registers a library's operators and backends: all of them, or none. A file is loaded only once."""
    if not isinstance(path, str | PathLike):
        raise Error(f"a library is named by its path, not by {type(path).__name__}")
    given = user_path(path)
    if not given.is_file():
        raise Error(
            f"cannot load {given}: {'it is not a file' if given.exists() else 'there is no such file'}"
        )
    resolved = given.resolve()
    if resolved in LOADED:
        return LOADED[resolved]
    before = set(CUSTOM_OPERATORS)
    try:
        (_run_python if given.suffix.lower() == ".py" else register_shared_object)(given)
    except BaseException:
        for name in CUSTOM_OPERATORS.keys() - before:
            unregister(name)
        raise
    added = {name: each for name, each in CUSTOM_OPERATORS.items() if name not in before}
    if not added:
        raise Error(f"{given} registers no operator and no backend")
    operators = {name: each for name, each in added.items() if isinstance(each, LibraryOperator)}
    LOADED[resolved] = Library(resolved, operators, tuple(name for name in added if name not in operators))
    LIBRARY_PATHS.append(resolved)
    return LOADED[resolved]


def _run_python(path: Path) -> None:
    try:
        runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        reason = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Error(f"cannot load {path}{f', at line {lines[-1]}' if lines else ''}: {reason}") from error
