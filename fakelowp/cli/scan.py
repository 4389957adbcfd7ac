"""`fakelowp scan`, and the options that it shares with `fakelowp fix`."""

from pathlib import Path

import click

from fakelowp.cli.common import (
    PATH,
    Command,
    console,
    fallback_option,
    finish,
    json_option,
    library_option,
    model_argument,
    print_json,
    refuse_overwriting,
)
from fakelowp.errors import Error
from fakelowp.files import write_file
from fakelowp.printing import one_line
from fakelowp.scanning import Finding, Scan, scan
from fakelowp.scanning.measures import describe_error
from fakelowp.scanning.scanner import TOLERANCE

_SHOWN = 5  # harmful findings on the terminal without --all


def sample_options(command: Command) -> Command:
    """Passes `model`, `init_net`, `inputs`, `profile`, `tolerance`, `fallback` and `as_json`."""
    options = (
        model_argument,
        click.option(
            "--inputs",
            type=PATH,
            multiple=True,
            required=True,
            help="One sample: an .npz, .npy, .pb or .safetensors file, or a folder of them. May be repeated.",
        ),
        click.option(
            "--profile", metavar="P", default="fp16", show_default=True, help="As name[,knob=value...]."
        ),
        click.option(
            "--tolerance",
            type=float,
            default=TOLERANCE,
            show_default=True,
            help="The relative error that the outputs may have.",
        ),
        fallback_option,
        library_option,
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command("scan")
@sample_options
@click.option("--report", type=PATH, help="Write a self-contained HTML report to this file.")
@click.option("--all", "everything", is_flag=True, help="Print every finding, the harmless ones too.")
def command(
    model: Path,
    init_net: Path | None,
    inputs: tuple[Path, ...],
    profile: str,
    tolerance: float,
    fallback: str | None,
    as_json: bool,
    report: Path | None,
    everything: bool,
) -> None:
    """Find where a model breaks in low precision, and why.

    Runs MODEL under a profile beside a run in fp32, and prints the causes of their difference, most
    harmful first. The exit status is 1 if any is harmful.
    """
    if report:
        refuse_overwriting("--report", report, model, init_net, *inputs)
    result = scan(model, list(inputs), profile, tolerance=tolerance, fallback=fallback, init_net=init_net)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result, everything)
    if report:
        write_file(report, result.to_html())
        click.echo(one_line(f"Report: {report}"))
    if result.not_emulated and not result.nodes:
        raise Error("there is nothing to judge: no node that computes was emulated")
    finish(bool(result.harmful))


def _print(result: Scan, everything: bool) -> None:
    terminal = console()
    terminal.print(result.headline, style="bold", soft_wrap=True)
    shown = result.findings if everything else result.harmful[:_SHOWN] or result.harmless[:_SHOWN]
    for rank, finding in enumerate(shown, 1):
        title, *lines = map(one_line, _lines(finding, result.samples))
        terminal.print(f"\n{rank:2}. {title}", style="red" if finding.harmful else "green", soft_wrap=True)
        terminal.print("\n".join(f"    {line}" for line in lines), soft_wrap=True)
    if left := len(result.findings) - len(shown):
        terminal.print(f"\n--all prints the other {left:,}.")
    for note in result.notes:
        terminal.print(one_line(note), style="yellow", soft_wrap=True)


def _lines(finding: Finding, samples: int) -> list[str]:
    sample = f" (sample {finding.sample + 1})" * (samples > 1)
    if not finding.node:
        return [finding.title, finding.detail + sample, f"effect on the outputs: {finding.effect_text}"]
    own, inherited = describe_error(finding.own_error), describe_error(finding.inherited_error)
    return [
        f"{'' if finding.harmful else 'harmless '}{finding.title}",
        f"{finding.step}: {finding.detail}{sample}",
        f"effect on the outputs: {finding.effect_text}; own error: {own}; inherited: {inherited}",
        *["it shows once an earlier fault is mended"] * finding.hidden,
    ]
