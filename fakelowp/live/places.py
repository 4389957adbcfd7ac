"""Where in the user's program a call to torch comes from."""

import inspect
import os
from pathlib import Path
from types import CodeType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))


class Place(NamedTuple):
    module: str  # its path from the outermost module at work
    source: str  # "file:line" of the innermost code that is neither torch's nor ours


class Places:
    """Reads the stack. Hooks on modules would be the whole process's, and turn off fast paths in others."""

    def __init__(self, within: CodeType | None = None) -> None:
        self._within = within
        self._paths = WeakKeyDictionary[torch.nn.Module, WeakKeyDictionary[torch.nn.Module, str]]()

    def here(self) -> Place:
        frame, modules, source = inspect.currentframe(), [], ""
        while frame and (code := frame.f_code) is not self._within:
            if not source and not code.co_filename.startswith(_LIBRARIES):
                source = f"{code.co_filename}:{frame.f_lineno}"
            if code.co_varnames[:1] == ("self",) and isinstance(
                own := frame.f_locals.get("self"), torch.nn.Module
            ):
                modules.append(own)
            frame = frame.f_back
        if not modules:
            return Place("", source)
        if (root := modules[-1]) not in self._paths:
            self._paths[root] = WeakKeyDictionary({each: path for path, each in root.named_modules()})
        paths = self._paths[root]
        return Place(next(paths[each] for each in modules if each in paths), source)
