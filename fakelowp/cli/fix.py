"""`fakelowp fix`."""

from pathlib import Path

import click

from fakelowp.cli import common
from fakelowp.cli.scan import sample_options, showing_progress
from fakelowp.printing import one_line
from fakelowp.scanning.fixing import fix, names_file


@click.command("fix")
@sample_options(several_profiles=False)
@click.option("--output", type=common.PATH, help="The model to write.", show_default="MODEL-mixed.onnx")
def command(
    model: Path,
    init_net: Path | None,
    inputs: tuple[Path, ...],
    profile: str,
    tolerance: float,
    metric: str,
    fallback: str | None,
    as_json: bool,
    output: Path | None,
) -> None:
    """Keep a few nodes in fp32 so that MODEL works in fp16 or bf16.

    Writes a mixed-precision ONNX model that has room for larger values than the samples show, and whose
    emulated outputs are within the tolerance. The names of the fp32 nodes go in a .fp32.txt file beside
    it. Of several samples, the last third test the choice. The exit status is 1 if no set of nodes works.
    """
    output = output or model.parent / f"{model.stem}-mixed.onnx"
    common.check_output("--output", output, model, init_net, *inputs)
    names = names_file(output)
    common.check_output("--output", names, model, init_net, *inputs)
    with showing_progress():
        result = fix(
            model,
            list(inputs),
            profile,
            tolerance=tolerance,
            metric=metric,
            output=output,
            fallback=fallback,
            init_net=init_net,
        )
    failed = result.model is None
    if as_json:
        common.print_json(
            result.to_json() | {"output": None if failed else output, "names": None if failed else names}
        )
    else:
        click.echo(result)
        if not failed:
            click.echo(one_line(f"Wrote {output}, and the names of the fp32 nodes to {names}"))
    common.finish(failed)
