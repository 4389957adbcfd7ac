"""`fakelowp run`."""

from collections import Counter
from pathlib import Path

import click

from fakelowp.cli import common
from fakelowp.errors import BackendFailure
from fakelowp.printing import one_line, visible


@click.command("run")
@common.model_argument
@click.option("--inputs", type=common.PATH, help=f"The inputs: {common.TENSORS}.")
@common.backend_option("emulator:nnpi")
@click.option(
    "--output",
    type=common.PATH,
    required=True,
    help="Where the outputs go: an .npz or .safetensors file, or for one output .npy or .pb.",
)
@common.fallback_option
@common.library_option
@common.json_option
def command(
    model: Path,
    init_net: Path | None,
    inputs: Path | None,
    backend: str,
    output: Path,
    fallback: str | None,
    as_json: bool,
) -> None:
    """Run MODEL, an ONNX model or a Caffe2 net, on one backend and save its outputs."""
    from fakelowp.checking import run
    from fakelowp.frontends.tensor_files import write_tensors
    from fakelowp.graph.precision import describe_cast

    common.check_output("--output", output, model, init_net, inputs)
    try:
        outputs = run(model, inputs, backend, init_net=init_net, fallback=fallback)
    except BackendFailure as failure:
        click.echo(visible(f"{failure.stderr}\n{failure.kind.capitalize()}: {failure}".lstrip()), err=True)
        if as_json:
            common.print_json({"verdict": failure.kind, "error": str(failure), "stderr": failure.stderr})
        common.finish(True)
    write_tensors(output, outputs)
    if as_json:
        types = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in outputs.items()}
        common.print_json(
            {
                "output": output,
                "outputs": types,
                "placement": outputs.placement,
                "cast": outputs.cast,
                "assumed": outputs.assumed,
            }
        )
        return
    for name, array in outputs.items():
        click.echo(f"{one_line(name)}: {array.dtype}{list(array.shape)}")
    if outputs.cast:
        click.echo(describe_cast(outputs.cast))
    if outputs.assumed:
        click.echo(
            f"Assumed by the profile, and neither measured nor simulated: {', '.join(outputs.assumed)}."
        )
    ran = ", ".join(f"{count} on {name}" for name, count in Counter(outputs.placement.values()).items())
    click.echo(f"Nodes: {ran or 'none'}\nWrote {output}")
