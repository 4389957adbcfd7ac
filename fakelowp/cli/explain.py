"""`fakelowp explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fakelowp.cli import common
from fakelowp.errors import Error
from fakelowp.printing import visible

if TYPE_CHECKING:
    from fakelowp.dumps import Dump
    from fakelowp.explaining import Explanation


@click.command("explain")
@click.argument("dump", type=common.PATH)
@click.option(
    "--seconds",
    type=click.IntRange(1, 10**6),
    default=30,
    show_default=True,
    metavar="N",
    help="How much CPU time the search may take.",
)
@click.option(
    "--out",
    type=common.PATH,
    metavar="DIR",
    show_default="DUMP/tell-apart",
    help="Where to write a case that tells several matches apart.",
)
@common.library_option
@common.json_option
def command(dump: Path, seconds: int, out: Path | None, as_json: bool) -> None:
    """Find the smallest change to the profile under which the emulator gives DUMP's recorded outputs.

    DUMP may also be a case from `fakelowp vectors` with its result. It needs no device.
    The exit status is 0 if a change was found, and 1 if none was.
    """
    from fakelowp.checking.explanation import explain_dump

    recorded, home = _read(dump)
    found = explain_dump(recorded, seconds)
    lines, distinction = [found.sentence], None
    if len(found.matches) > 1:
        advice, distinction = _tell_apart(recorded, found, out, home, seconds / 3)
        lines.append(advice)
    if not found.complete:
        lines.append("Time ran out before every change was tried; --seconds gives more.")
    if as_json:
        names = ("matches", "patterns", "tried", "complete")
        result = {name: getattr(found, name) for name in names}
        common.print_json(
            result | {"explanation": found.sentence, "base": found.base.name, "tell_apart": distinction}
        )
    else:
        click.echo(visible("\n".join(lines)))
    common.finish(not found.matches)


def _read(path: Path) -> tuple["Dump", Path]:
    from fakelowp.checking import make_dump
    from fakelowp.dumps import dump_folder, read_dump
    from fakelowp.sweeps.vectors import is_case, judged_cases

    if not is_case(path):
        return read_dump(path), dump_folder(path)
    data, finding = next(judged_cases(path))
    if isinstance(finding, str):
        raise Error(f"{data}: {finding}")
    return make_dump(finding, explain=False), path


def _tell_apart(
    dump: "Dump", found: "Explanation", out: Path | None, home: Path, seconds: float
) -> tuple[str, dict[str, Any] | None]:
    """Writes a case on which the matches differ. Gives what to say of it, and the same for --json."""
    from fakelowp.checking.explanation import graph_to_explain
    from fakelowp.explaining.telling_apart import tell_apart

    distinction = tell_apart(graph_to_explain(dump), dump.feeds, found.profiles, found.base, seconds)
    if not distinction:
        return "No input was found that tells them apart; for these operators they may be the same.", None
    folder = out or home / "tell-apart"
    try:
        if not out and folder.is_symlink():
            raise Error(f"{folder} is a link")
        outcomes = distinction.write(folder)
    except Error as error:
        return f"A case tells them apart, but {error}; name another folder with --out.", None
    model, inputs = folder / "model.onnx", folder / "inputs.npz"
    lines = [f"To tell them apart, run {model} on {inputs}. It gives"]
    lines += [f"  {name} if {' or '.join(matches)}" for name, matches in outcomes.items()]
    return "\n".join(lines), {"model": model, "inputs": inputs, "outcomes": outcomes}
