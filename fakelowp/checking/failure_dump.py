"""From a finding to a dump."""

import platform
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from fakelowp import __version__
from fakelowp.backends import Backend
from fakelowp.backends.partitioned import Partitioned
from fakelowp.backends.protocol import abilities_of
from fakelowp.checking.programs import primary, profile_of
from fakelowp.checking.verdict import Result
from fakelowp.dumps import Dump, Side, describe_case, replay_command, write_dump
from fakelowp.errors import Error
from fakelowp.graph.custom import LIBRARY_PATHS


def make_dump(finding: Result, seed: int | None = None, explain: bool = True) -> Dump:
    """With `explain`, the backend runs on more inputs, and a quick search for the cause follows."""
    dump = Dump(
        finding.graph,
        finding.feeds,
        _side(finding.backend),
        _side(finding.against),
        finding.criterion,
        finding.verdict.value,
        "",
        finding.actual and dict(finding.actual),
        finding.expected and dict(finding.expected),
        finding.output_gradients,
        blames_against=finding.blames_against,
        stderr=finding.stderr,
        seed=seed,
        figures=finding.comparison.to_json() if finding.comparison is not None else {},
        placement=finding.placement,
        versions=_versions(),
        libraries=tuple(map(str, LIBRARY_PATHS)),
    )
    dump = replace(dump, summary=finding.report(describe_case(dump)))
    if explain and finding.comparison is not None and not finding.output_gradients:
        # A check that passes should not pay for importing the strategies.
        from fakelowp.checking.explanation import QUICK_SECONDS, explain_dump, run_trials

        dump = replace(dump, trials=run_trials(finding, dump))
        with suppress(Error):  # `fakelowp explain` says why there is none
            found = explain_dump(dump, QUICK_SECONDS, thorough=False)
            if not (found.matches or found.patterns):
                return dump
            further = "" if found.matches else " `fakelowp explain` searches further."
            summary = f"{dump.summary}\nExplanation: {found.sentence}{further}"
            dump = replace(dump, summary=summary, explanation=found.sentence, matches=tuple(found.matches))
    return dump


def save(dump: Dump) -> tuple[str, Path | None]:
    """Writes a dump, and gives the report to show. One that cannot be written does not hide the failure."""
    try:
        folder = write_dump(dump)
    except Error as error:
        return f"{dump.summary}\nThere is no dump: {error}", None
    return f"{dump.summary}\nDump: {folder}\nReplay: {replay_command(dump, folder)}", folder


def _side(backend: Backend) -> Side:
    own = primary(backend)
    return Side(
        own.name,
        profile_of(own),
        {str(name): str(version) for name, version in abilities_of(own).versions.items()},
        _side(backend.fallback) if isinstance(backend, Partitioned) else None,
    )


def _versions() -> dict[str, str]:
    import llvmlite
    import onnx

    modules = {module.__name__: module.__version__ for module in (np, ml_dtypes, onnx, llvmlite)}
    return {
        "fakelowp": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
    } | modules
