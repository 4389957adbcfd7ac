"""Identifies the build of everything that a sweep runs, so that one night never mixes two builds."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fakelowp import __version__
from fakelowp.backends import Backend
from fakelowp.backends.loading import Spec
from fakelowp.backends.protocol import abilities_of
from fakelowp.backends.registry import ENTRY_POINT_GROUP
from fakelowp.checking.programs import profile_of
from fakelowp.errors import Error
from fakelowp.files import file_sha256, user_path
from fakelowp.sweeps.pairs import Pair, load_bench

# Code and what it is built from. A log that a backend writes beside its code is no part of a build.
_BUILD_SUFFIXES = frozenset({".py", ".so", ".dylib", ".dll", ".pyd", ".toml", ".npy", ".bin"})


def build_of(pairs: Iterable[Pair], libraries: Iterable[Path]) -> dict[str, str]:
    """A version or a digest for each part."""
    build = dict(shared_code(libraries))
    for pair in dict.fromkeys(pairs):
        bench = load_bench(pair)
        for text, backend in ((pair.backend, bench.backend), (pair.against, bench.against)):
            build[backend.name] = _backend_build(text, backend)
    return build


def shared_code(libraries: Iterable[Path]) -> tuple[tuple[str, str], ...]:
    """The parts that must be the same on every worker. Its device may have another name or serial number."""
    loaded = ((f"the library {path}", _digest([path])) for path in libraries)
    return ("fakelowp", _own_build()), ("NumPy", np.__version__), *loaded


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The parts that differ. Nights that record no build come from an earlier fakelowp."""
    parts = sorted({*before, *now}) if before else ["fakelowp"]
    return [part for part in parts if before.get(part) != now.get(part)]


@cache
def _own_build() -> str:
    """The version alone stays the same from one commit to the next."""
    return f"{__version__} {_digest([*_package_files('fakelowp'), *_package_files('fakelowp.reference')])}"


def _backend_build(text: str, backend: Backend) -> str:
    versions = abilities_of(backend).versions
    parts = sorted(f"{name} {version}" for name, version in versions.items())
    if profile := profile_of(backend):
        parts.append(f"profile {hashlib.sha256(profile.to_toml().encode()).hexdigest()[:16]}")
    return ", ".join([*parts, *_code_of(Spec.parse(text))] if text else parts)


def _code_of(spec: Spec) -> list[str]:
    """What `versions` may leave out: a plug-in's package, and the files that the options name."""
    parts, files = [], []
    for point in entry_points(group=ENTRY_POINT_GROUP):
        if point.name.lower() == spec.name:
            parts += [f"{point.dist.name} {point.dist.version}"] if point.dist else []
            files += _package_files(point.module.partition(".")[0])
    options = {key.lower(): value for key, value in spec.options}
    library = options.pop("library", "")
    if spec.name == "onnxifi":
        library = library or os.environ.get("OSS_ONNXIFI_LIB", "")
    files += _library_files(library) if library else []
    files += filter(_is_built, map(user_path, (spec.profile, *options.values())))
    if "fallback" in options:
        with suppress(Error):  # a plug-in may mean something else by it
            parts += _code_of(Spec.parse(options["fallback"]))
    return [*parts, f"files {_digest(files)}"] if files else parts


def _library_files(name: str) -> list[Path]:
    """A bare name is the dynamic loader's to find."""
    folders = [".", *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), f"{sys.prefix}/lib"]
    folders += ["/usr/local/lib", "/usr/lib64", "/usr/lib"]
    return [path for folder in folders if os.path.isfile(path := folder / user_path(name))][:1]


def _package_files(name: str) -> list[Path]:
    if not (spec := find_spec(name)):
        return []
    found = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*")]
    return sorted(filter(_is_built, found or [Path(spec.origin or "")]))


def _is_built(path: Path) -> bool:
    return not _BUILD_SUFFIXES.isdisjoint(path.suffixes) and os.path.isfile(path)


def _digest(files: Iterable[Path]) -> str:
    """By content, since a CI job installs the same build afresh each time."""
    return hashlib.sha256("".join(sorted(set(map(file_sha256, files)))).encode()).hexdigest()[:16]
