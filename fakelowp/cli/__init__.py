"""The command line. Each command is `command` in the module of its name, imported only when it is used."""

import traceback
import warnings
from importlib import import_module
from typing import Any

import click

from fakelowp import __version__
from fakelowp.cli.common import fail, note_error
from fakelowp.cli.streams import guarded_streams
from fakelowp.errors import Error, unknown
from fakelowp.float_flags import default_flags

COMMANDS = {
    "sweep": "Compare two backends on generated cases, and shrink what fails.",
    "run": "Run a model on one backend and save its outputs.",
    "check": "Compare two backends on a model, or judge saved results.",
    "vectors": "Write cases for a device that Python cannot call.",
    "replay": "Run a dumped failure again.",
    "explain": "Find the arithmetic that gives a dump's recorded outputs.",
    "report": "Write a sweep's results as an HTML page.",
    "scan": "Find where a model breaks in low precision, and why.",
    "fix": "Keep a few nodes in fp32 so that a model works.",
    "probe": "Learn a backend's arithmetic and write its profile.",
    "list": "Show operators, profiles, knobs and backends.",
}

BAD_INPUT = 2
INTERNAL_ERROR = 3
INTERRUPTED = 130


class _LazyGroup(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        with guarded_streams(BAD_INPUT):
            return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]  # once imported, the submodule `list` hides the built-in here

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            raise unknown("command", cmd_name, COMMANDS)
        return import_module(f"fakelowp.cli.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([*COMMANDS.items()])

    @default_flags
    def invoke(self, ctx: click.Context) -> Any:
        """No error ends in status 1, which is kept for findings."""
        warnings.formatwarning = lambda message, *_, **__: f"fakelowp: warning: {message}\n"
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except Error as error:
            fail(str(error), BAD_INPUT)
        except MemoryError:
            fail("there is not enough memory for this", BAD_INPUT)
        except click.UsageError as error:
            note_error(ctx, error.format_message())
            raise
        except KeyboardInterrupt:
            fail("interrupted", INTERRUPTED)
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                fail(f"cannot use {error.filename}: {error.strerror}", BAD_INPUT)
            traceback.print_exc()
            fail(f"internal error, not a finding: {error!r:.200}; please report it", INTERNAL_ERROR)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fakelowp")
def main() -> None:
    """Computes on a CPU, bit for bit, what a low-precision accelerator computes, and tests real
    compilers and devices against that.

    The exit status is 0 for agreement; 1 for a mismatch or a finding; 2 for bad input, output that cannot
    be written, or a comparison that showed nothing; and 3 for a fault in fakelowp itself.
    """
