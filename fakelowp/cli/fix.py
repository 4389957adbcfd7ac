"""`fakelowp fix`."""

from pathlib import Path

import click

from fakelowp.backends import load_backend
from fakelowp.cli.common import PATH, finish, print_json, refuse_overwriting
from fakelowp.cli.scan import sample_options
from fakelowp.files import write_file
from fakelowp.graph.export import save_onnx
from fakelowp.pages import visible
from fakelowp.profiles import load_profile
from fakelowp.scanning.findings import describe_error
from fakelowp.scanning.fixing import Fix, fix
from fakelowp.scanning.samples import load_samples


@click.command("fix")
@sample_options
@click.option("--output", type=PATH, help="The model to write.", show_default="MODEL-mixed.onnx")
def command(
    model: Path,
    init_net: Path | None,
    inputs: tuple[Path, ...],
    profile: str,
    tolerance: float,
    fallback: str | None,
    as_json: bool,
    output: Path | None,
) -> None:
    """Keep a few nodes in fp32 so that a model works.

    Writes a mixed-precision ONNX model whose emulated outputs are within the tolerance, and beside it
    a .fp32.txt file with the names of the nodes that it keeps. The exit status is 1 if no set does.
    """
    loaded, second = load_profile(profile), None if fallback is None else load_backend(fallback)
    samples = load_samples(model, list(inputs), init_net)
    output = output or model.with_name(f"{model.stem}-mixed.onnx")
    refuse_overwriting("--output", output, model, init_net, *inputs, *samples[0].graph.sources)
    result = fix(samples, loaded, tolerance, second)
    names = output.with_suffix(".fp32.txt")
    if result.graph:
        save_onnx(result.graph, output, result.ranks)
        write_file(names, "".join(visible(node.name).replace("\n", "\\n") + "\n" for node in result.kept))
    if as_json:
        written = {"output": output, "names": names} if result.graph else {"output": None, "names": None}
        print_json({**result.to_json(), "profile": loaded.name, "tolerance": tolerance, **written})
    else:
        click.echo(_summary(result, f"{loaded} (tolerance {describe_error(tolerance)})"))
        if result.graph:
            click.echo(f"Wrote {output}, and the names of the fp32 nodes to {names}")
    finish(not result.graph)


def _summary(result: Fix, conditions: str) -> str:
    before, after = describe_error(result.error_before), describe_error(result.error)
    if not result.graph:
        return (
            f"No set of nodes fixes the model under {conditions}: with all {result.choices:,} in fp32 the "
            f"error is still {after}. Its inputs and outputs keep their types, which may be too narrow."
        )
    if not result.kept:
        return f"No node needs fp32: the error is {after} under {conditions}."
    return (
        f"Keeping {len(result.kept):,} of {result.choices:,} nodes in fp32 takes the error from {before} to "
        f"{after} under {conditions}." + " None of them can be dropped." * result.minimal
    )
