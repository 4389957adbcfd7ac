"""Two backends to compare, first as data that can travel to another machine, then loaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.builtin import PROFILE_BACKENDS
from fakelowp.backends.loading import Spec
from fakelowp.backends.protocol import abilities_of
from fakelowp.checking import baseline_for, choose_criterion
from fakelowp.checking.defaults import with_flags_of
from fakelowp.checking.programs import profile_of
from fakelowp.comparison import Criterion
from fakelowp.comparison.criteria import CLAIMS, claim_kind
from fakelowp.errors import Error
from fakelowp.files import user_path
from fakelowp.profiles import Format, Profile, load_profile, profile_from_toml
from fakelowp.profiles.formats import FP16, FP32, FP64, format_of
from fakelowp.profiles.loading import split_options
from fakelowp.strategies.catalogue import float_dtype


@dataclass(frozen=True)
class ProfileFile:
    written: str  # as the user named it
    path: Path
    text: str


@dataclass(frozen=True)
class Pair:
    """Empty text stands for the default."""

    backend: str
    against: str = ""
    criterion: str = ""
    dtype: str = ""
    gradients: bool = False
    files: tuple[ProfileFile, ...] = ()

    def with_files(self, folder_of: Callable[[str], Path]) -> "Pair":
        """Reads the profiles that it names, so that workers need no file and later edits do not count."""
        files = []
        for key, text in (
            ("backends", self.backend),
            ("against", self.against),
            ("criterion", self.criterion),
        ):
            if written := _profile_file(text):
                path = folder_of(key) / user_path(written)
                files.append(ProfileFile(written, path.absolute(), load_profile(path).to_toml()))
        return replace(self, files=tuple(files))


@dataclass(frozen=True, eq=False)
class Bench:
    """A loaded pair, and what kind of cases suit it."""

    name: str  # the same from night to night
    backend: Backend
    against: Backend
    criterion: Criterion
    gradients: bool
    format: Format
    dtype: np.dtype | None
    is_real: bool  # whether either side is not ours, and so may be slow to compile


@lru_cache(maxsize=256)
def load_bench(pair: Pair) -> Bench:
    backend = _backend(pair.backend, pair)
    against = _backend(pair.against, pair) if pair.against else baseline_for(backend)
    backend, against = with_flags_of(against, backend), with_flags_of(backend, against)
    kind = claim_kind(pair.criterion)
    shipped = _shipped(pair.criterion.partition(":")[2].strip(), pair) if kind else None
    given = Criterion(kind, profile=shipped) if shipped else pair.criterion or None
    criterion = choose_criterion(given, backend, against)
    sides = (backend, against)
    for side in sides:
        if pair.gradients and not (abilities_of(side).gradients or profile_of(side)):
            raise Error(f"{side.name} computes no gradients")

    formats = [profile.format for side in sides if (profile := profile_of(side))]
    is_real = len(formats) < len(sides)
    formats = [format for format in formats if format != FP64]
    dtype = float_dtype(pair.dtype) if pair.dtype else None
    if dtype is None and is_real:
        preferred = [name for side in sides if (name := abilities_of(side).preferred_format)]
        dtype = float_dtype(preferred[0]) if preferred else FP16.dtype
    elif dtype is None and criterion.kind in CLAIMS and formats:  # which judges by the graph's type
        dtype = formats[0].dtype or FP32.dtype
    if dtype is not None:
        formats.append(format_of(dtype) or FP32)
    narrowest = min(formats, key=lambda format: format.exponent_bits + format.mantissa_bits, default=FP16)

    # Results and known failures that were stored when `bound` alone was the default keep their names.
    plain = str(criterion).replace("+noise", "")
    is_default = plain == str(choose_criterion(None, backend, against)).replace("+noise", "")
    remarks = [
        *([] if is_default else [str(criterion)]),
        *([f"{format_of(dtype)} graphs"] if pair.dtype and dtype is not None else []),
        *(["gradients"] if pair.gradients else []),
    ]
    name = f"{backend.name} vs {against.name}" + (f" ({', '.join(remarks)})" if remarks else "")
    return Bench(name, backend, against, criterion, pair.gradients, narrowest, dtype, is_real)


def _profile_file(text: str) -> str:
    """The .toml file in `name:FILE,knob=value` or `FILE,knob=value`, if there is one."""
    head = split_options(text)[0] if ".toml" in text.lower() else ""
    if not head.lower().endswith(".toml"):
        return ""
    name, _, rest = head.partition(":")
    return rest.strip() if name.strip().lower() in (*PROFILE_BACKENDS, *CLAIMS) else head


def _shipped(text: str, pair: Pair) -> Profile | None:
    head, knobs = split_options(text)
    file = next((file for file in pair.files if file.written == head), None)
    return profile_from_toml(file.text, head).with_knobs(**knobs) if file else None


def _backend(text: str, pair: Pair) -> Backend:
    written = _profile_file(text)
    if not written:
        return load_backend(text)
    spec = Spec.parse(text if text.strip().index(written) else f"emulator:{text}")
    if spec != spec.without("isolate", "timeout"):  # its own worker process reads the file
        path = next(file.path for file in pair.files if file.written == written)
        return load_backend(str(replace(spec, profile=str(path))))
    profile = _shipped(str(spec).partition(":")[2], pair)
    assert profile
    return PROFILE_BACKENDS[spec.name](profile)
