"""The progress bar and the summary table."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fakelowp.pages import number
from fakelowp.printing import visible
from fakelowp.sweeps.records import FIXED, PASS, Tally
from fakelowp.sweeps.reports.wording import VERDICTS, conclusion, description, extent, title
from fakelowp.sweeps.summary import Summary
from fakelowp.sweeps.triage import severity

_LINES_IN_A_LOG = 10


class ProgressBar:
    """A bar on a terminal; in a log, a line for each tenth of a phase that takes long."""

    _QUIET_SECONDS = 30

    def __init__(self, bar: progress.Progress) -> None:
        self._bar, self._task, self._logged = bar, bar.add_task("Starting", total=None, remark=""), 0

    def begin(self, phase: str, total: float, done: float = 0) -> None:
        self._bar.reset(self._task, description=phase, total=total, completed=int(done), remark="")
        self._logged = 0

    def update(self, done: float, remark: str = "") -> None:
        self._bar.update(self._task, completed=done, remark=remark)
        task = self._bar.tasks[0]
        tenth = int(task.percentage * _LINES_IN_A_LOG / 100)
        if (
            not self._bar.console.is_terminal
            and tenth > self._logged
            and (task.elapsed or 0) > self._QUIET_SECONDS
        ):
            self._logged = tenth
            self.say(f"{task.description}: {task.percentage:.0f}% {remark}")

    def say(self, message: str) -> None:
        self._bar.console.print(message, soft_wrap=True)


@contextmanager
def progress_bar(console: Console) -> Iterator[ProgressBar]:
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[remark]}"),
    )
    bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=4)
    if console.is_terminal:
        bar.start()
    try:
        yield ProgressBar(bar)
    finally:
        if console.is_terminal:
            bar.stop()


def print_summary(summary: Summary, console: Console) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(visible(text), style), soft_wrap=True)

    for pair, total in summary.pairs.items():
        say(pair, "bold")
        tallies = {operator: tally for (name, operator), tally in summary.cells.items() if name == pair}
        console.print(_table(tallies, total))
    for failure in summary.failures:
        cause = failure.cause
        style = "green" if cause.status == FIXED else "bold red" if failure.is_alarm else "yellow"
        where = f" on {cause.pair}" if len(summary.pairs) > 1 else ""
        say(f"{cause.status.upper()}  {title(failure)}{where} ({severity(cause)}; {extent(failure)})", style)
        for line in description(failure) if cause.status != FIXED else ():
            say(f"  {line}")
        console.print()
    resumed = f", {summary.resumed:,} examples resumed" if summary.resumed else ""
    verdict = "bold red" if summary.alarms or summary.futility else "bold green"
    say(f"{conclusion(summary)} (seed {summary.night.seed}{resumed})", verdict)


def _table(tallies: dict[str, Tally], total: Tally) -> Table:
    verdicts = [verdict for verdict in VERDICTS if total.count(verdict) or verdict == PASS]
    table = Table("operator", box=SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for header in ("examples", *verdicts, "max ULP", "max abs", "max rel"):
        table.add_column(header, justify="right", overflow="fold")
    for operator, tally in tallies.items():
        if not tally.examples:
            continue
        counts = [f"{count:,}" if count else "" for count in map(tally.count, verdicts)]
        figures = [number(each) for each in (tally.max_ulp, tally.max_abs, tally.max_rel) if tally.errors]
        style = "red" if tally.failed else "" if tally.count(PASS) else "dim"
        table.add_row(Text(visible(operator)), f"{tally.examples:,}", *counts, *figures, style=style)
    return table
