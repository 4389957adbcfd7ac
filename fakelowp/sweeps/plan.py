"""What a sweep is to do: a plan file and the command line, merged and checked before any work."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fakelowp import __version__
from fakelowp.backends.builtin import PROFILE_BACKENDS
from fakelowp.backends.loading import Spec
from fakelowp.errors import Error
from fakelowp.files import user_path
from fakelowp.graph.custom import LIBRARY_PATHS
from fakelowp.strategies import REGIMES
from fakelowp.sweeps.builds import build_of
from fakelowp.sweeps.drawing import default_operators, is_custom, operators_named, require_cases
from fakelowp.sweeps.pairs import Pair, load_bench
from fakelowp.sweeps.settings import MOST_EXAMPLES, PLAN_KEYS, SWEEP_KEYS, parse_settings, read_versioned

VERSION = 1
EXAMPLES_IF_NAMED = 100
EXAMPLES_OF_ALL = len(REGIMES)
DEFAULT_MAX_DISK = 10**9
LEAST_MAX_DISK = 100_000


@dataclass(frozen=True)
class Cell:
    """One operator on one pair of backends."""

    pair: Pair
    name: str  # the pair's
    operator: str
    examples: int
    named: bool  # whether the user asked for this very operator, and not for a pattern or for all


@dataclass(frozen=True)
class SweepPlan:
    cells: tuple[Cell, ...]
    seed: int | None = None  # None: a new one each night
    seconds: float | None = None
    known: Path | None = None
    max_disk: int = DEFAULT_MAX_DISK
    libraries: tuple[Path, ...] = ()

    @property
    def key(self) -> str:
        """Equal for two commands that would run the same examples, whatever the build of the backends."""
        cells = [
            (cell.name, cell.operator, cell.examples, [file.text for file in cell.pair.files])
            for cell in sorted(self.cells, key=lambda cell: (cell.name, cell.operator))
        ]
        return hashlib.sha256(repr((__version__, cells, self.seed, self.seconds)).encode()).hexdigest()[:16]

    @cached_property
    def build(self) -> dict[str, str]:
        return build_of((cell.pair for cell in self.cells), self.libraries)

    @property
    def examples(self) -> int | None:
        """None if only time limits them."""
        counts = [cell.examples for cell in self.cells]
        return None if MOST_EXAMPLES in counts else sum(counts)


def make_plan(file: Path | None = None, **given: Any) -> SweepPlan:
    """`given` has a plan's keys, and wins over the file. None leaves a key unset."""
    overrides = parse_settings({k: v for k, v in given.items() if v is not None}, PLAN_KEYS, "the command")
    written, sections = _read(file) if file else ({}, [{}])
    settings = written | overrides

    def folder_of(key: str) -> Path:
        """A path in a plan is relative to the plan."""
        return file.parent if file and key not in overrides else Path()

    if libraries := settings.get("libraries"):
        from fakelowp import library

        for path in libraries:
            library.load(folder_of("libraries") / user_path(path))
    cells: dict[tuple[str, str], Cell] = {}
    for section in sections:
        merged = written | section | overrides
        usual = EXAMPLES_IF_NAMED if "operators" in merged else EXAMPLES_OF_ALL
        examples = merged.get("examples", MOST_EXAMPLES if "time" in settings else usual)
        operators = _operators(merged, str(file) if file and "operators" not in overrides else "")
        for pair in _pairs(merged):
            pair = pair.with_files(folder_of)
            for operator, named in operators.items():
                require_cases(operator)
                its_pair = _for_custom_kernels(pair) if is_custom(operator) else pair
                name = load_bench(its_pair).name
                cells[name, operator] = Cell(its_pair, name, operator, examples, named)
    if not any(cell.examples for cell in cells.values()):
        raise Error("the sweep would run no example, and so could show nothing")
    max_disk = settings.get("max_disk", DEFAULT_MAX_DISK)
    if max_disk < LEAST_MAX_DISK:
        raise Error(f"max_disk must be at least 100kB, to hold one night's results, not {max_disk:,} bytes")
    known = folder_of("known") / user_path(settings["known"]) if "known" in settings else None
    return SweepPlan(
        tuple(cell for cell in cells.values() if cell.examples),
        settings.get("seed"),
        settings.get("time"),
        known,
        max_disk,
        tuple(LIBRARY_PATHS),
    )


def _read(file: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    where = f"the plan {file}"
    document = read_versioned(file, VERSION, where)
    if not document:
        raise Error(f"{where} is empty")
    settings = parse_settings(document, PLAN_KEYS, where)
    sections = [
        parse_settings(each, SWEEP_KEYS, f"[[sweep]] of {where}") for each in settings.pop("sweep", [])
    ]
    return settings, sections or [{}]


def _operators(settings: Mapping[str, Any], where: str) -> dict[str, bool]:
    """Each operator, and whether it was named in full."""

    def listed(texts: Iterable[str]) -> list[str]:
        return [name for text in texts for name in operators_named(text, where)]

    given, excluded = settings.get("operators", ()), listed(settings.get("exclude", ()))
    named = listed(text for text in given if "*" not in text)
    return {name: name in named for name in listed(given) or default_operators() if name not in excluded}


def _pairs(settings: Mapping[str, Any]) -> list[Pair]:
    """Each profile in turn goes wherever the emulator or the reference is named without one."""
    common = {key: settings[key] for key in ("criterion", "dtype", "gradients") if key in settings}
    backends, against = settings.get("backends", ("emulator",)), settings.get("against", "")
    if "profiles" in settings and all(_with_profile(each, "nnpi") == each for each in (*backends, against)):
        raise Error(
            "the plan's profiles would go unused: name the emulator or the reference without a profile"
        )
    return [
        Pair(_with_profile(backend, profile), _with_profile(against, profile), **common)
        for backend in backends
        for profile in settings.get("profiles", ("",))
    ]


def _for_custom_kernels(pair: Pair) -> Pair:
    """Such a kernel has an arithmetic of its own, which no profile describes."""
    return replace(pair, against=pair.against or "exact", criterion=pair.criterion or "bound+noise")


def _with_profile(backend: str, profile: str) -> str:
    spec = Spec.parse(backend)
    if not profile or spec.profile or spec.name not in PROFILE_BACKENDS:
        return backend
    return str(replace(spec, profile=profile))
