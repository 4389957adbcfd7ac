"""Options and output that the commands share."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

from fakelowp.errors import Error
from fakelowp.printing import to_json, visible

if TYPE_CHECKING:
    from rich.console import Console

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)  # the readers give the message
TENSORS = "an .npz, .npy, .pb or .safetensors file, or a folder of them"
_JSON = "fakelowp.json"


def model_argument(command: Command) -> Command:
    """Passes `model` and `init_net`."""
    command = click.option("--init-net", type=PATH, help="The init net, if MODEL is a Caffe2 net.")(command)
    return click.argument("model", type=PATH)(command)


def backend_option(default: str | None, shown: str | bool = True) -> Callable[[Command], Command]:
    described = "The backend, as name[:profile][,option=value...]."
    return click.option("--backend", metavar="B", default=default, show_default=shown, help=described)


against_option = click.option(
    "--against",
    metavar="B",
    help="The backend to compare with.",
    show_default="the reference on the same profile; exact for a real backend",
)
criterion_option = click.option(
    "--criterion",
    metavar="C",
    help="exact, ulp:N, allclose:RTOL,ATOL, bound[:PROFILE], noise[:PROFILE] or bound+noise[:PROFILE].",
    show_default="exact between the reference and the emulator, else bound+noise",
)
fallback_option = click.option(
    "--fallback", metavar="B", help="Run unsupported operators on this backend, such as onnxruntime."
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    default=0,
    show_default=True,
    metavar="S",
    help="Seeds what is drawn.",
)


def _load_libraries(context: click.Context, option: click.Parameter, paths: Sequence[Path]) -> None:
    if paths and not context.resilient_parsing:
        from fakelowp import library

        for path in paths:
            library.load(path)


library_option = click.option(
    "--library",
    type=PATH,
    multiple=True,
    expose_value=False,
    callback=_load_libraries,
    help="Load custom operators and backends from this library. May be repeated.",
)


def _note_json(context: click.Context, option: click.Parameter, wanted: bool) -> bool:
    if wanted:
        printed = context.meta[_JSON] = []
        context.find_root().with_resource(_json_alone(printed))
    return wanted


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_note_json,
    help="Print one JSON object, and nothing else, on standard output.",
)


@contextmanager
def _json_alone(printed: list[str]) -> Iterator[None]:
    """Sends all other output to standard error, a C library's too, and prints the object at the end."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if printed and os.name == "posix":
            import ctypes

            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        if printed:
            click.echo(printed[-1])


def note_error(context: click.Context, message: str) -> None:
    """With --json, an error is the object, unless the command has given one."""
    if context.meta.get(_JSON) == []:
        print_json({"error": message})


def fail(message: str, status: int) -> NoReturn:
    context = click.get_current_context()
    note_error(context, message)
    click.echo(f"fakelowp: {visible(message)}", err=True)
    context.exit(status)


def print_json(value: Any) -> None:
    """Gives the object of a command that has `json_option`."""
    click.get_current_context().meta[_JSON].append(to_json(value))


def console(stderr: bool = False) -> "Console":
    """A console on which users' text stays text."""
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, width=None if is_terminal else 160
    )


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(title, "bold") if title else None, title_justify="left", box=SIMPLE_HEAD)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    console().print(table)


def check_output(option: str, output: Path, *needed: Path | None) -> None:
    """Before the work starts, refuses a place that cannot be written or that holds a `needed` file."""
    place = Path(os.path.realpath(output))
    if place.is_dir() or any(each and _same_file(place, each) for each in needed):
        raise Error(f"{output} is a folder or a file that the command needs; choose another {option}")
    folder = next(each for each in output.absolute().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise Error(f"cannot write {output}: {folder} is not a writable folder; choose another {option}")


def _same_file(place: Path, other: Path) -> bool:
    return place == Path(os.path.realpath(other)) or (
        place.exists() and other.exists() and place.samefile(other)
    )


def finish(found: bool) -> NoReturn:
    """Ends the command with status 1 for a mismatch or a finding, and 0 otherwise."""
    click.get_current_context().exit(int(found))
