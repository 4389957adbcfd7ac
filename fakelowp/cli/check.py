"""`fakelowp check`."""

from pathlib import Path

import click

from fakelowp.cli import common


@click.command("check")
@common.model_argument
@click.option("--inputs", type=common.PATH, help="A file or a folder of tensors.", show_default="drawn")
@common.backend_option(None, "FAKELOWP_BACKEND, or emulator:nnpi")
@common.against_option
@common.criterion_option
@click.option("--gradients", is_flag=True, help="Compare gradients too, for drawn output gradients.")
@click.option("--output-gradients", type=common.PATH, help="Compare gradients too, for these.")
@common.seed_option
@common.fallback_option
@common.library_option
@common.json_option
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
) -> None:
    """Compare two backends on MODEL, an ONNX model or a Caffe2 net.

    A failure is cut down to the first node at which they diverge, explained, and dumped.
    """
    from fakelowp.checking import draw_feeds, localise, make_dump
    from fakelowp.checking.api import examine_model, require_decided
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
    finding = localise(examine_model(graph, feeds, backend, against, criterion, fallback, upstream))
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
