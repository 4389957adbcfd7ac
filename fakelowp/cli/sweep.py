"""`fakelowp sweep`."""

from pathlib import Path
from typing import Any

import click

from fakelowp.cli import BAD_INPUT, common
from fakelowp.errors import Error
from fakelowp.files import write_file


@click.command("sweep")
@click.argument("operators", nargs=-1, metavar="[OP]...")
@click.option(
    "--backend",
    "backends",
    metavar="B",
    multiple=True,
    help="The backend, as name[:profile][,option=value...]. May be repeated.",
    show_default="emulator:nnpi",
)
@common.against_option
@common.criterion_option
@click.option(
    "--examples",
    type=int,
    metavar="N",
    help="Examples for each operator.",
    show_default="100; 12 if none is named",
)
@click.option("--time", metavar="T", help="Search for this long, such as 90s or 8h.")
@click.option(
    "--seed", type=int, metavar="S", help="Seeds the cases.", show_default="0, then 1 more each night"
)
@click.option(
    "--dtype", metavar="TYPE", help="The graphs' float type.", show_default="fp16 for a real backend"
)
@click.option("--gradients", is_flag=True, default=None, help="Compare gradients too.")
@click.option("--plan", "plan_file", type=common.PATH, help="A TOML plan. Options win over it.")
@click.option(
    "--out", type=common.PATH, metavar="DIR", help="Keep results here, to resume and to compare nights."
)
@click.option("--jobs", type=click.IntRange(1, 1024), metavar="J", help="Use this many local processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Use the Dask cluster that has this scheduler.")
@click.option("--known", metavar="FILE", help="Failures that keep the exit status at 0.")
@click.option("--accept", is_flag=True, help="Add what fails to the file of known failures.")
@click.option(
    "--max-disk", metavar="SIZE", help="The most that results and dumps may take.", show_default="1GB"
)
@click.option("--junit", type=common.PATH, metavar="FILE", help="Write JUnit XML here.")
@common.library_option
@common.json_option
def command(
    plan_file: Path | None,
    out: Path | None,
    jobs: int | None,
    scheduler: str | None,
    accept: bool,
    junit: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare two backends on generated cases, and shrink what fails.

    OP is an ONNX or Caffe2 operator, a net such as MLP or Graph, or a pattern with *. The default is every
    operator that computes, and every net. `fakelowp list operators` names them.
    """
    from fakelowp.sweeps.plan import make_plan
    from fakelowp.sweeps.reports.junit import to_junit
    from fakelowp.sweeps.reports.terminal import print_summary, progress_bar
    from fakelowp.sweeps.running import sweep
    from fakelowp.sweeps.store import FILE_NAME

    if jobs and scheduler:
        raise Error("give --jobs or --scheduler, not both: a cluster's size is set by its workers")
    plan = make_plan(plan_file, **{key: value for key, value in settings.items() if value != ()})
    if junit:
        common.check_output("--junit", junit, plan_file, plan.known, out, out and out / FILE_NAME)
    with progress_bar(common.console(stderr=True)) as progress:
        summary = sweep(plan, progress, out, jobs or 1, scheduler, accept)
    try:
        if as_json:
            common.print_json(summary.to_json())
        else:
            print_summary(summary, common.console())
    finally:  # neither report is lost because the other cannot be written
        if junit:
            write_file(junit, to_junit(summary))
    if summary.futility:
        common.fail(summary.futility, BAD_INPUT)
    common.finish(bool(summary.alarms))
