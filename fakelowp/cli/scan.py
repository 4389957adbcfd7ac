"""`fakelowp scan`, and the options that it shares with `fakelowp fix`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from pathlib import Path

import click
from rich.text import Text

from fakelowp.cli import common
from fakelowp.errors import Error
from fakelowp.files import write_file
from fakelowp.frontends.loading import load_samples
from fakelowp.printing import one_line
from fakelowp.scanning import Finding, Scan
from fakelowp.scanning.measures import ERROR, describe_error
from fakelowp.scanning.report import render_report
from fakelowp.scanning.scanner import TOLERANCE, Request, scan_samples
from fakelowp.scanning.stepping import PROGRESS

_SHOWN = 5  # causes on the terminal without --all
_FIRST_LINE, _NEXT_LINES = 2.0, 10.0  # seconds until a line of progress, where there is no terminal


def sample_options(several_profiles: bool) -> Callable[[common.Command], common.Command]:
    """Passes `model`, `init_net`, `inputs`, `profile`, `tolerance`, `metric`, `fallback` and `as_json`."""
    options = (
        common.model_argument,
        click.option(
            "--inputs",
            type=common.PATH,
            multiple=True,
            required=True,
            help=f"One sample: {common.TENSORS}. May be repeated.",
        ),
        click.option(
            "--profile",
            metavar="P",
            multiple=several_profiles,
            default=["fp16"] if several_profiles else "fp16",
            show_default=True,
            help="A name or a .toml file, then any [,knob=value...]."
            + " Repeat it to compare several." * several_profiles,
        ),
        click.option(
            "--tolerance",
            type=float,
            metavar="T",
            default=TOLERANCE,
            show_default=True,
            help="The error that the outputs may have, in the metric's units.",
        ),
        click.option(
            "--metric",
            metavar="M",
            default=ERROR,
            show_default=True,
            help="How the outputs' error is measured: error (relative), top1, kl or cosine.",
        ),
        common.fallback_option,
        common.library_option,
        common.json_option,
    )
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


@contextmanager
def showing_progress() -> Iterator[None]:
    """On standard error: one line that changes on a terminal, and else a new line now and then."""
    terminal, due = common.console(stderr=True), time.monotonic() + _FIRST_LINE
    status = terminal.status("Reading the model") if terminal.is_terminal else None

    def show(record: logging.LogRecord) -> bool:
        nonlocal due
        if status:
            status.update(Text(one_line(record.getMessage())))
        elif time.monotonic() >= due:
            click.echo(one_line(record.getMessage()), err=True)
            due = time.monotonic() + _NEXT_LINES
        return False

    PROGRESS.addFilter(show)
    PROGRESS.setLevel(logging.INFO)
    try:
        with status or nullcontext():
            yield
    finally:
        PROGRESS.setLevel(logging.NOTSET)
        PROGRESS.removeFilter(show)


@click.command("scan")
@sample_options(several_profiles=True)
@click.option("--report", type=common.PATH, help="Write a self-contained HTML report to this file.")
@click.option("--all", "everything", is_flag=True, help="Print every finding, the harmless ones too.")
def command(
    model: Path,
    init_net: Path | None,
    inputs: tuple[Path, ...],
    profile: tuple[str, ...],
    tolerance: float,
    metric: str,
    fallback: str | None,
    as_json: bool,
    report: Path | None,
    everything: bool,
) -> None:
    """Find where a model breaks in low precision, and why.

    Runs MODEL under a profile beside a run in fp32, and prints the causes of their difference, most
    harmful first. Several profiles give one table that compares them. The exit status is 1 if any
    cause is harmful, and 2 if there is nothing to judge.
    """
    if report:
        common.check_output("--report", report, model, init_net, *inputs)
    with showing_progress():
        requests = [Request.load(each, tolerance, metric, fallback) for each in dict.fromkeys(profile)]
        samples = load_samples(model, list(inputs), init_net)
        results = [replace(scan_samples(samples, request), model=model.name) for request in requests]
    if as_json:
        objects = [result.to_json() for result in results]
        common.print_json({"scans": objects} if len(profile) > 1 else objects[0])
    elif len(results) == 1:
        _print(results[0], everything)
    else:
        _compare(results, everything)
    if report:
        write_file(report, render_report(results))
        click.echo(one_line(f"Report: {report}"))
    if any(result.not_emulated and not result.nodes for result in results):
        raise Error("there is nothing to judge: no node that computes was emulated")
    common.finish(any(result.harmful for result in results))


def _compare(results: list[Scan], everything: bool) -> None:
    first = results[0]
    rows = [
        (
            one_line(each.profile.name),
            each.verdict,
            describe_error(each.error, each.metric),
            len(each.harmful),
            len(each.harmless),
            one_line(each.groups[0].title) if each.harmful else "",
        )
        for each in results
    ]
    title = one_line(f"{first.model} (tolerance {describe_error(first.tolerance, first.metric)})")
    common.print_table(
        ["Profile", "Verdict", first.metric.capitalize(), "Harmful", "Harmless", "Worst cause"], rows, title
    )
    for result in results:
        if everything:
            click.echo()
            _print(result, everything)
        for note in () if everything else result.notes:
            common.console().print(one_line(f"{result.profile}: {note}"), style="yellow", soft_wrap=True)


def _print(result: Scan, everything: bool) -> None:
    terminal = common.console()
    terminal.print(result.headline, style="bold", soft_wrap=True)
    groups = [
        each for each in result.groups if everything or each.findings[0].harmful == bool(result.harmful)
    ]
    left = len(result.findings)
    for rank, group in enumerate(groups if everything else groups[:_SHOWN], 1):
        harmful, shown = group.findings[0].harmful, group.findings if everything else group.findings[:1]
        title = one_line(f"{rank:2}. {'' if harmful else 'harmless '}{group.title}")
        terminal.print(f"\n{title}", style="red" if harmful else "green", soft_wrap=True)
        for finding in shown:
            place = f"{finding.node!r}{f' in {finding.module}' if finding.module else ''}"
            lines = [f"{'' if everything else 'the worst is '}{place}"] * (len(group.findings) > 1)
            lines += [
                ("  " if lines and everything else "") + line for line in _lines(finding, result.samples)
            ]
            terminal.print("\n".join(f"    {one_line(line)}" for line in lines), soft_wrap=True)
        left -= len(shown)
    if left:
        terminal.print(f"\n--all prints the other {left:,}.")
    for note in result.notes:
        terminal.print(one_line(note), style="yellow", soft_wrap=True)


def _lines(finding: Finding, samples: int) -> list[str]:
    sample = f" (sample {finding.sample + 1})" * (samples > 1)
    if not finding.node:
        return [finding.detail + sample, f"effect on the outputs: {finding.effect_text}"]
    own, inherited = describe_error(finding.own_error), describe_error(finding.inherited_error)
    return [
        f"{finding.step}: {finding.detail}{sample}",
        f"effect on the outputs: {finding.effect_text}; own error: {own}; inherited: {inherited}",
        *["it shows once an earlier fault is mended"] * finding.hidden,
    ]
