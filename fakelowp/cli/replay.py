"""`fakelowp replay`."""

from pathlib import Path

import click

from fakelowp.cli import common


@click.command("replay")
@click.argument("dump", type=common.PATH)
@common.backend_option(None, "as recorded")
@click.option("--against", metavar="B", help="The backend to compare with.", show_default="as recorded")
@click.option("--criterion", metavar="C", help="What counts as agreement.", show_default="as recorded")
@common.fallback_option
@common.library_option
@common.json_option
def command(
    dump: Path,
    backend: str | None,
    against: str | None,
    criterion: str | None,
    fallback: str | None,
    as_json: bool,
) -> None:
    """Run the case in DUMP again. The exit status is 1 if it still fails, and 0 if not.

    A dump never loads a library or a plug-in: name those again with --backend, --fallback or --library.
    """
    from fakelowp.checking.api import require_decided
    from fakelowp.checking.replaying import replay, reproduced
    from fakelowp.dumps import read_dump

    recorded = read_dump(dump)
    finding = replay(recorded, backend, against, criterion, fallback)
    if as_json:
        common.print_json(finding.to_json() | {"dump": dump, "reproduced": reproduced(finding, recorded)})
    require_decided(finding)
    if not as_json:
        click.echo(finding.report())
    common.finish(finding.failed)
