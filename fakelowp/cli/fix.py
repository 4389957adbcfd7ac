"""`fakelowp fix`."""

from pathlib import Path

import click

from fakelowp.backends import load_backend
from fakelowp.cli.common import PATH, finish, print_json, refuse_overwriting
from fakelowp.cli.scan import sample_options
from fakelowp.files import write_file
from fakelowp.frontends import is_caffe2
from fakelowp.frontends.loading import load_samples
from fakelowp.graph.nodes import list_by_operator
from fakelowp.printing import one_line
from fakelowp.profiles import load_profile
from fakelowp.scanning.fixing import Fix, fix
from fakelowp.scanning.measures import describe_error
from fakelowp.scanning.writing import describe_changes, write_checked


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
    names = output.parent / f"{output.stem}.fp32.txt"
    for path in (output, names):
        refuse_overwriting("--output", path, model, init_net, *inputs, *samples[0].graph.sources)
    result = fix(samples, loaded, tolerance, second)
    changes = {}
    if result.graph:
        source = None if is_caffe2(model, init_net) else model
        changes = write_checked(samples[0].graph, result.graph, result.ranks, source, output)
        write_file(names, "".join(one_line(node.name) + "\n" for node in result.kept))
    if as_json:
        written = {"output": output, "names": names} if result.graph else {"output": None, "names": None}
        print_json(
            {
                **result.to_json(),
                "profile": loaded.name,
                "tolerance": tolerance,
                **written,
                "changes": changes,
            }
        )
    else:
        lines = [_summary(result, f"{loaded} (tolerance {describe_error(tolerance)})")]
        if result.not_emulated:
            operators = list_by_operator(result.not_emulated)
            lines.insert(
                0,
                f"Not emulated, so the errors may be larger than those below: {operators}.",
            )
        if result.graph:
            lines += [f"  {line}" for line in describe_changes(changes)]
            lines.append(f"Wrote {output}, and the names of the fp32 nodes to {names}")
        click.echo("\n".join(map(one_line, lines)))
    finish(not result.graph)


def _summary(result: Fix, conditions: str) -> str:
    before, after = describe_error(result.error_before), describe_error(result.error)
    if not result.graph:
        return (
            f"No set of nodes fixes the model under {conditions}: with all {result.choices:,} in fp32 the "
            f"error is still {after}. Its inputs and outputs keep their types, which may be too narrow."
        )
    if not result.kept and result.error != result.error_before:
        return f"Moving the model's own Casts takes the error from {before} to {after} under {conditions}."
    if not result.kept:
        return f"No node needs fp32: the error is {after} under {conditions}."
    return (
        f"Keeping {len(result.kept):,} of {result.choices:,} nodes in fp32 takes the error from {before} to "
        f"{after} under {conditions}." + " None of them can be dropped." * result.minimal
    )
