"""What a backend is compared with, and how, when the user does not say."""

import os
from typing import Any

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.builtin import ProfileBackend, Reference
from fakelowp.backends.loading import Spec
from fakelowp.checking.programs import as_backend, primary, profile_of
from fakelowp.comparison import Criterion, parse_criterion
from fakelowp.comparison.criteria import BOUND, EXACT
from fakelowp.errors import Error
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
    """The other engine on the backend's profile, or `exact` if it has none."""
    backend = load_backend(backend)
    profile = narrow_profile(backend)
    if not profile:
        return load_backend("exact")
    return load_backend(profile) if _engine(backend) == "reference" else Reference(profile)


def choose_criterion(given: str | Criterion | None, backend: Any, against: Any) -> Criterion:
    sides = as_backend(backend), as_backend(against)
    profiles = list(filter(None, map(narrow_profile, sides)))
    criterion = parse_criterion(given) if given is not None else EXACT if len(profiles) == 2 else BOUND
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
