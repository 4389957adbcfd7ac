"""A whole sweep, from a plan to its summary."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fakelowp.dumps import read_dump, write_dump
from fakelowp.errors import Error
from fakelowp.sweeps.known import add_known, marked, read_known
from fakelowp.sweeps.night import NightRun, Progress
from fakelowp.sweeps.plan import SweepPlan
from fakelowp.sweeps.records import FIXED, Interruption
from fakelowp.sweeps.store import open_store
from fakelowp.sweeps.summary import Failure, Summary, summarise_night
from fakelowp.sweeps.workers import start_workers


def sweep(
    plan: SweepPlan,
    progress: Progress,
    out: Path | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    accept: bool = False,
) -> Summary:
    """Without `out` only the dumps are kept. `accept` adds the failures to the plan's file of known ones."""
    if accept and not plan.known:
        raise Error("--accept needs a file to add the failures to: name one with --known")
    if plan.known and not (accept or plan.known.exists()):
        raise Error(f"cannot read {plan.known}: there is no such file; --accept makes it from what fails")
    known = read_known(plan.known) if plan.known and plan.known.exists() else []
    with (
        _folder(out) as folder,
        open_store(folder, create=True) as store,
        store.lock(plan.key, progress.say),
        start_workers(jobs, scheduler, progress.say) as workers,
    ):
        run = NightRun(plan, store, workers, progress)
        causes = run.run()
        if accept and plan.known:
            add_known(
                plan.known,
                [each for each in causes if each.status != FIXED and not marked(each, known).known],
            )
            known = read_known(plan.known)
        run.conclude(known)
        named = {(cell.name, cell.operator) for cell in plan.cells if cell.named}
        summary = summarise_night(store, run.number, run.resumed, named)
        if not out:
            summary = replace(summary, failures=list(map(_rehoused, summary.failures)))
    return summary


@contextmanager
def _folder(out: Path | None) -> Iterator[Path]:
    if out:
        try:
            yield out
        except Interruption as error:
            raise Error(f"{error}; the same command resumes the sweep") from None
        return
    with tempfile.TemporaryDirectory(prefix="fakelowp-sweep-") as scratch:
        yield Path(scratch)


def _rehoused(failure: Failure) -> Failure:
    """With its dump where dumps go by default."""
    return replace(failure, dump=failure.dump and write_dump(read_dump(failure.dump)))
