"""From a dump back to a finding. What a dump says never picks code to run or a file to read."""

import atexit
import re
import shlex
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fakelowp.backends import Backend, load_backend
from fakelowp.backends.answers import Saved, as_recorded, is_answer
from fakelowp.backends.builtin import PROFILE_BACKENDS
from fakelowp.backends.loading import is_safe_from_data
from fakelowp.checking.programs import with_fallback
from fakelowp.checking.sides import examine
from fakelowp.checking.verdict import Result, Verdict
from fakelowp.comparison.tensor import same_bits
from fakelowp.dumps import Dump, Side
from fakelowp.errors import Error
from fakelowp.files import write_file
from fakelowp.frontends.feeds import check_sizes, checked_feeds
from fakelowp.graph.custom import is_registered
from fakelowp.profiles import Profile

_ISOLATION = re.compile(r",(?:isolate|timeout)=[\w.+-]+")


def replay(
    dump: Dump, backend: Any = None, against: Any = None, criterion: str | None = None, fallback: Any = None
) -> Result:
    """Whatever is given replaces what was recorded."""
    if unloaded := [node for node in dump.graph.nodes if node.is_custom and not is_registered(node)]:
        raise Error(f"{unloaded[0]} is a custom operator, and a dump never loads a library{_libraries(dump)}")
    feeds = checked_feeds(dump.graph, dump.feeds)
    check_sizes(dump.graph, feeds)
    finding = examine(
        dump.graph,
        feeds,
        _restored(dump.backend, backend, fallback, "--backend", dump),
        _restored(dump.against, against, fallback, "--against", dump),
        criterion or dump.criterion,
        dump.output_gradients,
    )
    return replace(finding, notes=(_relation(finding, dump), *finding.notes))


def reproduced(finding: Result, dump: Dump) -> bool:
    """Whether the verdict and every bit of both sides' outputs are as recorded."""
    return finding.verdict == dump.verdict and all(
        (now or {}).keys() == (then or {}).keys()
        and all(same_bits(now[name], then[name]) for name in now or ())
        for now, then in (
            (finding.actual or {}, dump.actual or {}),
            (finding.expected or {}, dump.expected or {}),
        )
    )


def _relation(finding: Result, dump: Dump) -> str:
    if isinstance(finding.backend, Saved):
        return f"The recorded results were judged again; {finding.backend.name} did not run."
    if reproduced(finding, dump):
        return "Reproduced" + (", bit for bit as recorded." if finding.comparison is not None else ".")
    if finding.verdict == dump.verdict:
        return "It fails again, but the outputs are not those recorded."
    outcome = "No longer fails" if finding.verdict is Verdict.PASS else "Not reproduced"
    return f"{outcome}: the recorded verdict was {dump.verdict!r}."


def _restored(side: Side, given: Any, fallback: Any, flag: str, dump: Dump) -> Backend:
    if fallback is None and side.fallback:
        fallback = _recorded_backend(side.fallback, "--fallback", dump)
    return with_fallback(_recorded_backend(side, flag, dump) if given is None else given, fallback)


def _recorded_backend(side: Side, flag: str, dump: Dump) -> Backend:
    if (engine := side.engine) and side.profile:
        if isolation := _ISOLATION.findall(side.name):
            return load_backend(f"{engine}:{_as_file(side.profile)}{''.join(isolation)}")
        return PROFILE_BACKENDS[engine](side.profile)
    if is_answer(side.name):
        if not (recorded := dump.expected if flag == "--against" else dump.actual):
            raise Error(f"a dump cannot call the {side.name}, and it left no results to judge again")
        return as_recorded(side.name, recorded)
    if not is_safe_from_data(side.name):
        raise Error(
            f"a dump never loads a library, a plug-in or a file by itself, and this one was made with "
            f"{side.name!r}; if you trust that, name it again with {flag} {shlex.quote(side.name)}"
            f"{_libraries(dump)}"
        )
    return load_backend(side.name)


def _libraries(dump: Dump) -> str:
    flags = shlex.join(word for path in dump.libraries for word in ("--library", path))
    return f"; it was made with {flags}" if flags else ""


def _as_file(profile: Profile) -> Path:
    """A worker process reads its profile from a file, and again each time that it restarts."""
    folder = tempfile.mkdtemp(prefix="fakelowp-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    write_file(Path(folder, "recorded.toml"), profile.to_toml())
    return Path(folder, "recorded.toml")
