"""The torch calls that run a graph, as plain data, for torch.compile and for a dump's reproduce.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from fakelowp.errors import Unsupported


class CallRecorder(TorchFunctionMode):
    """Tensors are numbered: first the given ones, and then each result as it appears."""

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self._tensors, self._calls = [*given], list[Any]()  # holding a tensor keeps its id its own
        self._numbers = {id(tensor): at for at, tensor in enumerate(given)}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        results = function(*arguments, **keywords or {})
        made = [
            x for x in (results if isinstance(results, tuple | list) else [results]) if torch.is_tensor(x)
        ]
        if made or function.__name__ == "__setitem__":
            if not (name := resolve_name(function)):
                raise Unsupported(f"torch's {function.__name__} has no name to record it by")
            named = {key: self._encoded(x) for key, x in (keywords or {}).items()}
            self._calls.append([name, self._encoded([*arguments]), named])
            for tensor in made:
                self._numbers[id(tensor)] = len(self._tensors)
                self._tensors.append(tensor)
        return results

    def _encoded(self, x: Any) -> Any:
        if torch.is_tensor(x):
            if id(x) in self._numbers:
                return {"tensor": self._numbers[id(x)]}
            return {"literal": [x.tolist(), str(x.dtype).removeprefix("torch."), [*x.shape]]}
        if isinstance(x, tuple | list | range):
            items = [*map(self._encoded, x)]
            return {"tuple": items} if isinstance(x, tuple) else items
        if isinstance(x, slice):
            return {"slice": self._encoded([x.start, x.stop, x.step])}
        if isinstance(x, torch.dtype | torch.memory_format):
            return {"torch": str(x).removeprefix("torch.")}
        if x is ... or isinstance(x, torch.device):
            return {"ellipsis" if x is ... else "device": None}
        return x.tolist() if isinstance(x, np.generic | np.ndarray) else x

    def program(self, outputs: Sequence[Any]) -> dict[str, Any]:
        return {"calls": self._calls, "outputs": [self._numbers[id(each)] for each in outputs]}
