"""`fakelowp check`."""

from pathlib import Path
from typing import NoReturn

import click

from fakelowp.cli import BAD_INPUT, common
from fakelowp.errors import Error


@click.command("check")
@common.model_argument
@click.option("--inputs", type=common.PATH, help=f"The inputs: {common.TENSORS}.", show_default="drawn")
@common.backend_option(None, "FAKELOWP_BACKEND, or emulator:nnpi")
@common.against_option
@common.criterion_option
@click.option("--gradients", is_flag=True, help="Compare gradients too, for drawn output gradients.")
@click.option("--output-gradients", type=common.PATH, help="Compare gradients too, for those in this file.")
@common.seed_option
@common.fallback_option
@common.library_option
@common.json_option
@click.option(
    "--actual", type=common.PATH, help="Judge the tensors that a device saved in this file or folder."
)
def command(
    model: Path,
    init_net: Path | None,
    inputs: Path | None,
    backend: str | None,
    against: str | None,
    criterion: str | None,
    gradients: bool,
    output_gradients: Path | None,
    seed: int,
    fallback: str | None,
    as_json: bool,
    actual: Path | None,
) -> None:
    """Compare two backends on MODEL, an ONNX model or a Caffe2 net.

    A failure is cut down to the first node at which they diverge, explained, and dumped.
    MODEL may also be a folder from `fakelowp vectors`, in which a device has left its results.
    The exit status is 1 for a failure, and 2 if the case is unsupported or inconclusive.
    """
    if model.is_dir():
        if any((init_net, inputs, backend, gradients, output_gradients, fallback, actual)):
            raise Error(
                "a folder of cases has its own inputs and results; it takes --against and --criterion"
            )
        _check_folder(model, against, criterion, as_json)
    if actual and not inputs:
        raise Error("--actual needs the --inputs that the device was given")
    from fakelowp.checking import draw_feeds, localise, make_dump
    from fakelowp.checking.api import device_of, examine_model, require_decided
    from fakelowp.checking.decision import needing_numbers
    from fakelowp.checking.failure_dump import save
    from fakelowp.checking.gradients import float_outputs
    from fakelowp.checking.random_feeds import draw_tensors
    from fakelowp.frontends import load_model

    graph, feeds = load_model(model, inputs, init_net)
    if inputs is None:
        graph, feeds = load_model(graph, draw_feeds(graph, seed))
    drawn = gradients and not output_gradients
    upstream = draw_tensors(float_outputs(graph.bound_to(feeds)), seed + 1) if drawn else output_gradients
    device = device_of(graph.bound_to(feeds), None, backend, actual, criterion)
    finding = localise(examine_model(graph, feeds, device, against, criterion, fallback, upstream))
    finding = needing_numbers(finding)
    result, report = finding.to_json() | {"dump": None}, finding.report()
    if finding.failed:
        dump = make_dump(finding, seed if inputs is None or drawn else None)
        report, folder = save(dump)
        result |= {"dump": folder, "explanation": dump.explanation, "matches": dump.matches}
    if as_json:
        common.print_json(result)
    require_decided(finding)
    if not as_json:
        click.echo(report + f"\nThe inputs were drawn with seed {seed}." * (inputs is None))
    common.finish(finding.failed)


def _check_folder(folder: Path, against: str | None, criterion: str | None, as_json: bool) -> NoReturn:
    from fakelowp.sweeps.reports.terminal import print_summary
    from fakelowp.sweeps.vectors import check_vectors

    summary, missing = check_vectors(folder, against, criterion)
    problem = summary.futility
    if missing:
        data, why = next(iter(missing.items()))
        problem = f"results missing or unreadable: {len(missing):,}; the first is in {data}: {why}"
    if as_json:
        ok = not (problem or summary.alarms)
        common.print_json(
            summary.to_json() | {"ok": ok, "missing": {str(data): why for data, why in missing.items()}}
        )
    elif summary.cells:
        print_summary(summary, common.console())
    if problem:
        common.fail(problem, 1 if summary.alarms else BAD_INPUT)
    common.finish(bool(summary.alarms))
