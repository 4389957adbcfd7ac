"""`fakelowp report`."""

from pathlib import Path

import click

from fakelowp.cli import common
from fakelowp.errors import Error
from fakelowp.files import write_file


@click.command("report")
@click.argument("folder", type=common.PATH, metavar="DIR")
@click.option(
    "--output", type=common.PATH, metavar="FILE", help="Where the page goes.", show_default="DIR/report.html"
)
@common.json_option
def command(folder: Path, output: Path | None, as_json: bool) -> None:
    """Write the results that `fakelowp sweep --out DIR` has kept as one HTML page."""
    from fakelowp.sweeps.reports.page import to_html
    from fakelowp.sweeps.reports.wording import conclusion
    from fakelowp.sweeps.store import open_store
    from fakelowp.sweeps.summary import summarise_folder

    page = output or folder / "report.html"
    with open_store(folder, create=False) as store:
        summary = summarise_folder(store)
        if not summary:
            raise Error(f"{store.path} holds no results yet")
        common.check_output("--output", page, store.path)
        write_file(page, to_html(summary, store, page))
    if as_json:
        common.print_json({**summary.to_json(), "report": page})
    else:
        unfinished = "" if summary.night.finished else f" Night {summary.number} has not finished."
        click.echo(f"{conclusion(summary)}{unfinished}\nWrote {page}")
