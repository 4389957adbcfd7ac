"""`fakelowp probe`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fakelowp.cli import common

if TYPE_CHECKING:
    from fakelowp.probing import Report


@click.command("probe")
@click.argument("backend")
@click.option("--output", type=common.PATH, metavar="PROFILE.toml", help="Write the commented profile here.")
@common.seed_option
@common.library_option
@common.json_option
def command(backend: str, output: Path | None, seed: int, as_json: bool) -> None:
    """Learn BACKEND's arithmetic from its results alone, and test the answer on fresh cases.

    `emulator:PROFILE.toml` then runs the profile. What could not be modelled is marked so, and the exit
    status is 0 whenever a profile was made.
    """
    from fakelowp.files import write_file
    from fakelowp.probing.api import investigate, profile_path

    path = output and profile_path(output)
    if path:
        common.check_output("--output", path)
    with common.console(stderr=True).status("Products") as status:
        report = investigate(backend, seed, progress=status.update)
    if path:
        write_file(path, report.to_toml())
    if as_json:
        common.print_json({"output": path, **report.to_json()})
    else:
        _print(report, path)


def _print(report: "Report", path: Path | None) -> None:
    rows = [
        (
            name,
            trial.status,
            trial.rate,
            f"{trial.results:,}",
            _spelt(report.knobs(name)),
            "; ".join(trial.notes),
        )
        for name, trial in report.trials.items()
    ]
    headers = ("Operator", "Verdict", "Match", "Results", "Own knobs", "Notes")
    common.print_table(headers, rows, title=_spelt(report.knobs()))
    click.echo(report.summary)
    click.echo(
        f"Wrote {path}, with the sizes tried." if path else "--output PROFILE.toml writes the profile."
    )


def _spelt(knobs: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}".lower() for name, value in knobs.items())
