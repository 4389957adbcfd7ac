"""From a backend string, `name[:profile][,option=value...]`, to a backend."""

import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fakelowp.backends.protocol import Backend, abilities_of
from fakelowp.backends.registry import DEFAULT_TIMEOUT, ENTRY_POINT_GROUP, Entry, all_entries, find_entry
from fakelowp.errors import Error, unknown
from fakelowp.files import MAX_TOML_BYTES, read_bytes, user_path
from fakelowp.float_flags import process_flags
from fakelowp.graph.custom import LIBRARY_PATHS
from fakelowp.profiles import Profile, load_builtin, load_profile
from fakelowp.profiles.loading import split_options

DEFAULT_PROFILE = "nnpi"

_FOLLOW_A_PROFILE = ("reference", "emulator")
_COMMON_OPTIONS = ("format", "isolate", "timeout")
_PLAIN_VALUE = re.compile(r"(?!.*\.\.)(\d[\d.]*|[\w:+-]*)")  # a number or a word, and so no path
_ENVIRONMENT = ("OSS_ONNXIFI_LIB", "FAKELOWP_LEGACY_PYTHON")


@dataclass(frozen=True)
class Spec:
    """A backend string, taken apart."""

    name: str
    profile: str
    options: tuple[tuple[str, str], ...]

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> "Spec":
        head, options = split_options(text)
        name, colon, profile = (piece.strip() for piece in head.partition(":"))
        if colon and not profile:
            raise Error(f"the backend {text!r} has no profile after its colon")
        common = {key: key.lower() for key in options if key.lower() in _COMMON_OPTIONS}
        return Spec(name.lower(), profile, tuple((common.get(key, key), options[key]) for key in options))

    def __str__(self) -> str:
        head = f"{self.name}:{self.profile}" if self.profile else self.name
        return _joined(head, dict(self.options))

    def without(self, *keys: str) -> "Spec":
        return replace(self, options=tuple(pair for pair in self.options if pair[0] not in keys))


def load_backend(given: str | os.PathLike[str] | Profile | Backend) -> Backend:
    """The backend that a string names. A profile alone means the emulator with that profile."""
    if isinstance(given, Profile):
        from fakelowp.backends.builtin import Emulator

        return Emulator(given)
    if callable(given) and not isinstance(given, type) and not hasattr(given, "supports"):
        from fakelowp.backends.answers import Function

        return Function(given)
    if not isinstance(given, str | os.PathLike):
        return _checked(given, "a backend must be a string such as 'emulator:nnpi', a function, or an object")
    spec, entry = _resolve(os.fspath(given))
    folder = os.getcwd() if spec.options else ""  # an option may be a relative path
    return _load(spec, entry, _profile_content(spec), folder, *map(os.environ.get, _ENVIRONMENT))


def is_safe_from_data(text: str) -> bool:
    """Whether a backend string that was read from data, such as a dump, may be loaded.

    It must name a backend that is known here, and pick neither code to run nor a file to read.
    """
    try:
        spec = Spec.parse(text)
        is_plain = not spec.profile and all(_PLAIN_VALUE.fullmatch(value) for _, value in spec.options)
        return is_plain and find_entry(spec.name) is not None and not _names_code(text)
    except Error:
        return False


def _names_code(text: str) -> bool:
    """Whether loading this backend string would run code that the string itself picks."""
    spec = Spec.parse(text)
    entry = find_entry(spec.name)
    return bool(entry and entry.plug_in) or any(
        key.lower() == "library" or (key.lower() == "fallback" and _names_code(value))
        for key, value in spec.options
    )


def _resolve(text: str) -> tuple[Spec, Entry]:
    spec = Spec.parse(text)
    if entry := find_entry(spec.name):
        return spec, entry
    head = split_options(text)[0]
    if not head.lower().endswith(".toml") or (spec.profile and not Path(head).exists()):
        try:
            load_builtin(head)
        except Error:
            own = f"; one of your own needs an entry point in the group {ENTRY_POINT_GROUP}"
            raise unknown("backend", spec.name, all_entries(), otherwise=own) from None
    return _resolve(f"emulator:{text}")


def _profile_content(spec: Spec) -> bytes:
    """Part of the cache's key, so that an edited profile is read again."""
    if not spec.profile.lower().endswith(".toml"):
        return b""
    return read_bytes(user_path(spec.profile), MAX_TOML_BYTES)


@lru_cache(maxsize=64)
@process_flags
def _load(spec: Spec, entry: Entry, *cache_key: object) -> Backend:
    if remedy := entry.lack():
        raise Error(f"the backend {spec.name} is not installed: {remedy}")
    options = dict(spec.options)
    timeout = _seconds(options["timeout"]) if "timeout" in options else DEFAULT_TIMEOUT
    if "isolate" in options:
        isolated = _flag(options["isolate"])
    else:
        isolated = "timeout" in options or entry.worker != "optional"
    if (isolated or entry.worker == "own") and not _has_workers():
        remedy = "" if entry.worker == "own" else "; isolate=false runs it in this process, with no timeout"
        raise Error(f"{spec} needs a worker process, which needs Linux or macOS{remedy}")
    if entry.worker == "own" and not isolated:
        raise Error(f"{spec.name} runs in a second interpreter, so it cannot take isolate=false")
    plain, profile = spec.without("isolate", "timeout"), None
    if spec.name in _FOLLOW_A_PROFILE:
        profile = load_profile(_joined(spec.profile or DEFAULT_PROFILE, dict(plain.options)))
    if isolated and entry.worker != "own":
        from fakelowp.backends.workers.isolated import Isolated

        if callable(entry.factory) and not LIBRARY_PATHS:
            raise Error(f"{spec.name} was registered from Python, so a worker process cannot load it")
        if spec.name == "exact":
            profile = _build(plain, entry).profile  # type: ignore[attr-defined]
        return Isolated(str(spec), str(plain), timeout, profile)
    if profile and "timeout" not in options:
        return _factory(spec.name, entry)(profile)
    return _build(spec, entry)


def _has_workers() -> bool:
    return sys.platform != "win32" and os.name == "posix" and find_spec("fcntl") is not None


def _build(spec: Spec, entry: Entry) -> Backend:
    factory = _factory(spec.name, entry)
    parameters = inspect.signature(factory).parameters
    options = dict(spec.without("isolate").options) | ({"profile": spec.profile} if spec.profile else {})
    if "timeout" in options and "timeout" not in parameters:
        raise Error(f"timeout needs a worker process, so it cannot go with isolate=false in {str(spec)!r}")
    common = ("isolate", "timeout") if spec.name == "exact" else _COMMON_OPTIONS
    format = options.pop("format", None) if "format" in common and "format" not in parameters else None
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        options = {key if key in parameters else key.lower(): value for key, value in options.items()}
        if spec.profile and "profile" not in parameters:
            raise Error(
                f"the backend {spec.name} has its own arithmetic and takes no profile; "
                "to choose the graph's float type, give it an option such as format=fp16"
            )
        for key in options:
            if key not in parameters:
                raise unknown("option", key, [*parameters, *common], f"the backend {spec.name}")
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise Error(f"the options of the backend {spec.name} are incomplete: {error}") from None
    with _starting(spec.name):
        backend = _checked(factory(**options), f"the backend {spec.name} must be an object")
    if format is not None:
        from fakelowp.backends.converting import Converting

        return Converting(str(spec), backend, format)
    # Dumps record the name, so it has to load this backend again.
    with suppress(AttributeError):
        backend.name = str(spec)
    return backend


def _factory(name: str, entry: Entry) -> Callable[..., Backend]:
    if callable(entry.factory):
        return entry.factory
    with _starting(f"{name} from {entry.factory}"):
        return resolve_name(entry.factory)


@contextmanager
def _starting(what: str) -> Iterator[None]:
    """A missing driver or device shows as any exception. No graph is to blame, so it is not a finding."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise Error(f"cannot load the backend {what}: {type(error).__name__}: {error}") from error


def _checked(backend: Any, requirement: str) -> Backend:
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise Error(f"{requirement} with `name`, `supports` and `compile`; got {backend!r:.80}")
    if not isinstance(versions := abilities_of(backend).versions, Mapping):
        raise Error(f"`versions` of the backend {backend.name} must be a dict, not {versions!r:.80}")
    return backend


def _joined(head: str, options: Mapping[str, str]) -> str:
    return ",".join([head, *(f"{key}={value}" for key, value in options.items())])


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise Error(f"isolate must be true or false, not {text!r}")
    return text.lower() in ("true", "1")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 10**6:
        raise Error(f"timeout must be a number of seconds above 0 and up to a million, not {text!r}")
    return seconds
