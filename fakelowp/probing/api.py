"""fakelowp.probe."""

import warnings
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp.backends import Backend, load_backend
from fakelowp.errors import Error
from fakelowp.files import user_path, write_file
from fakelowp.float_flags import default_flags
from fakelowp.operators.products.records import MATMUL
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import ROUNDED, knobs_of
from fakelowp.probing.prober import EVERYTHING, Prober
from fakelowp.probing.products import learn_product
from fakelowp.probing.report import Report
from fakelowp.profiles import KNOBS, Profile


def probe(backend: Any, *, output: str | PathLike[str] | None = None, seed: int = 0) -> Profile:
    """The profile of a backend, or of a function f(a, b) that multiplies two float32 matrices.

    The function may return its accumulators or rounded results, in any float type. `output` is a
    .toml file for the profile, with its match rates as comments. A warning names what was not modelled.
    """
    path = None if output is None else profile_path(output)
    report = investigate(backend, seed)
    if path:
        write_file(path, report.to_toml())
    if report.missed:
        reasons = (f"{name} ({'; '.join(report.trials[name].notes)})" for name in report.missed)
        warnings.warn(f"the profile does not model {', '.join(reasons)}", stacklevel=2)
    return report.profile


def profile_path(given: str | PathLike[str]) -> Path:
    """Refuses a name that could not be used, before the probe has taken its time."""
    if not isinstance(given, str | PathLike) or Path(given).suffix.lower() != ".toml":
        raise Error(f"the name of a profile's file must end in .toml, and {str(given)!r} does not")
    path = user_path(given)
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a folder")
    return path


@default_flags
def investigate(
    subject: Any,
    seed: int = 0,
    operators: Sequence[str] = EVERYTHING,
    progress: Callable[[str], object] = lambda operator: None,
) -> Report:
    rng = np.random.default_rng(KNOBS["seed"].parse(seed))
    if isinstance(subject, str | PathLike | Profile | Backend):
        return Prober(load_backend(subject), rng).report(operators, progress)
    if not callable(subject):
        raise Error(f"probe takes a backend, its string, or a function f(a, b), not {type(subject).__name__}")
    guess, trial = learn_product(Multiplier(subject), rng, may_be_accumulators=True)
    if not guess[ROUNDED]:
        trial.remarks.append("it returns accumulators, so results are taken to be rounded as inputs are")
    knobs = knobs_of(guess)
    profile = Profile("probed", knobs={name: knobs[name] for name in KNOBS if name in knobs})
    return Report(profile, {MATMUL.name: trial}, "a function")
