"""`fakelowp.emulate`."""

import warnings
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib import import_module
from os import PathLike
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.float_flags import default_flags
from fakelowp.profiles import Profile, load_profile


class Emulation:
    """What `with emulate(...)` gives. It may be entered again, and goes on counting."""

    def __init__(self, profile: Profile, falls_back: bool, watch: bool) -> None:
        home, kind = (
            ("watching", "WatchingMode") if watch else ("mode", "EmulatingMode")
        )  # which import torch
        self.profile, self._blocks = profile, list[AbstractContextManager[None]]()
        self._mode = getattr(import_module(f"fakelowp.live.{home}"), kind)(profile, falls_back)

    def __enter__(self) -> "Emulation":
        self._blocks.append(block := self._mode.active())
        block.__enter__()
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self._blocks.pop().__exit__(None, None, None)
        if not (kind or self._blocks or self._mode.narrow or not self.profile.format.is_narrow):
            warnings.warn(
                f"no narrow arithmetic happened under {self.profile}, since tensors keep their types; "
                "use .half(), .bfloat16() or autocast, or add cast=all to the profile",
                stacklevel=2,
            )
        quantiser, patterns = self._mode.quantiser, self.profile.arithmetic().exempt
        if quantiser and patterns and not (kind or self._blocks or quantiser.has_exempted):
            warnings.warn(f"no product ran in a module that exempt={patterns} matches", stacklevel=2)

    @property
    def emulated(self) -> Counter[str]:
        """The calls that followed the profile, by ATen's name."""
        return self._mode.emulated

    @property
    def not_emulated(self) -> Counter[str]:
        """Those that `fallback="torch"` left to torch."""
        return self._mode.not_emulated

    @property
    def findings(self) -> list[Any]:
        """The events so far, worst first."""
        if not hasattr(self._mode, "findings"):
            raise Error("findings are collected only with watch=True")
        return self._mode.findings


@default_flags
def emulate(
    profile: str | PathLike[str] | Profile = "fp16", fallback: str | None = None, watch: bool = False
) -> Emulation:
    """A context in which this thread's floating-point work in torch, on the CPU, follows a profile.

    A call that cannot be emulated raises Unsupported, unless `fallback` is "torch". With `watch`, overflows,
    underflows and the like are collected as `findings`.
    """
    if fallback not in (None, "torch"):
        raise unknown("fallback", str(fallback), ["torch"])
    loaded = load_profile(profile.removeprefix("emulator:") if isinstance(profile, str) else profile)
    if loaded.arithmetic().cast == "auto":
        loaded = replace(loaded.with_knobs(cast="declared"), name=loaded.name)
    try:
        return Emulation(loaded, fallback is not None, watch)
    except ImportError as error:
        raise Error(f"emulate needs {error.name}: run `pip install torch`") from None
