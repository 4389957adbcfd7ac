"""What a backend is compared with, and how, when the user does not say."""

import os
from dataclasses import replace
from importlib import import_module
from typing import Any

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.builtin import ProfileBackend, Reference
from fakelowp.backends.loading import Spec
from fakelowp.backends.partitioned import Partitioned
from fakelowp.checking.programs import as_backend, primary, profile_of
from fakelowp.comparison import Criterion, parse_criterion
from fakelowp.comparison.criteria import BOTH, CLAIMS, EXACT
from fakelowp.errors import Error
from fakelowp.graph import Graph
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import FP64

DEFAULT_BACKEND = "emulator:nnpi"


def backend_under_test() -> str:
    """pytest's --fakelowp-backend sets this variable."""
    return os.environ.get("FAKELOWP_BACKEND") or DEFAULT_BACKEND


def narrow_profile(backend: Backend) -> Profile | None:
    """The profile of the reference or the emulator; None for `exact` and for real backends."""
    profile = profile_of(backend)
    return profile if profile and profile.format != FP64 else None


def baseline_for(backend: Any) -> Backend:
    """The other engine on the backend's profile, Glow's for a library that narrows, or else `exact`."""
    backend = load_backend(backend)
    if _narrows(backend):
        return with_flags_of(backend, load_backend("reference:glow"))
    profile = narrow_profile(backend)
    if not profile:
        return load_backend("exact")
    return load_backend(profile) if _engine(backend) == "reference" else Reference(profile)


def with_flags_of(other: Backend, backend: Backend) -> Backend:
    """The glow profile does what the flags of the ONNXIFI library that faces it say."""
    profile, given = profile_of(backend), _library_flags(other)
    if given is None or not profile or not _flags().follows_glow(profile):
        return backend
    if isinstance(backend, Partitioned):
        return Partitioned(with_flags_of(other, backend.backend), backend.fallback)
    if not (knobs := _flags().knobs_for(profile, given)):
        return backend
    if isinstance(backend, ProfileBackend):
        return type(backend)(profile.with_knobs(**knobs))
    return load_backend(",".join([backend.name, *map("=".join, knobs.items())]))


def as_sent(graph: Graph, *backends: Backend) -> Graph:
    """Both sides run the operators that an ONNXIFI library is really sent."""
    if all(_library_flags(each) is None for each in backends):
        return graph
    return import_module("fakelowp.frontends.caffe2.exporting").with_gemms_as_sent(graph)


def _flags() -> Any:
    """Other backends should not pay for Caffe2's messages."""
    return import_module("fakelowp.frontends.caffe2.flags")


def _library_flags(backend: Backend) -> dict[str, str] | None:
    """None unless it is an ONNXIFI library."""
    name = primary(backend).name
    return dict(Spec.parse(name).options) if name.partition(",")[0] == "onnxifi" else None


def _narrows(backend: Backend) -> bool:
    given = _library_flags(backend)
    return bool(given and _flags().is_on(_flags().HALF, given))


def _claim(library: Backend, other: Backend) -> Profile | None:
    """The glow profile under the library's flags, if it narrows or is compared with that profile."""
    if _library_flags(library) is None:
        return None
    if (profile := profile_of(other)) and _flags().follows_glow(profile):
        return profile_of(with_flags_of(library, other))
    return profile_of(baseline_for(library)) if _narrows(library) else None


def choose_criterion(given: str | Criterion | None, backend: Any, against: Any) -> Criterion:
    sides = as_backend(backend), as_backend(against)
    profiles = list(filter(None, map(narrow_profile, sides)))
    criterion = parse_criterion(given) if given is not None else EXACT if len(profiles) == 2 else BOTH
    if criterion.kind in CLAIMS and not criterion.profile:
        criterion = replace(criterion, profile=_claim(*sides) or _claim(*sides[::-1]))
    if (
        criterion.kind == "exact"
        and len(profiles) == 2
        and all(profile.is_stochastic for profile in profiles)
        and _engine(sides[0]) != _engine(sides[1])
    ):
        raise Error(
            "the reference and the emulator draw different random numbers for stochastic rounding, so they "
            f"cannot agree bit for bit; choose another criterion, such as bound:{profiles[0].name}"
        )
    return criterion


def _engine(backend: Backend) -> str:
    backend = primary(backend)
    return backend.kind if isinstance(backend, ProfileBackend) else Spec.parse(backend.name).name
