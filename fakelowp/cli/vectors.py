"""`fakelowp vectors`."""

import shlex
from pathlib import Path

import click

from fakelowp.cli import common


@click.command("vectors")
@click.argument("operators", nargs=-1, metavar="[OP]...")
@click.option(
    "--profile",
    metavar="P",
    help="The arithmetic whose very bits the device must give.",
    show_default="none: any answer that rounding explains passes",
)
@click.option(
    "--examples",
    type=click.IntRange(1, 10**6),
    default=10,
    show_default=True,
    metavar="N",
    help="Cases for each operator.",
)
@common.seed_option
@click.option(
    "--format",
    type=click.Choice(["onnx", "hex", "c"], case_sensitive=False),
    default="onnx",
    show_default=True,
    help="ONNX's test data alone, or with hex files or a C header.",
)
@click.option("--out", type=common.PATH, required=True, metavar="DIR", help="A new folder for the cases.")
@common.json_option
def command(
    operators: tuple[str, ...],
    profile: str | None,
    examples: int,
    seed: int,
    format: str,
    out: Path,
    as_json: bool,
) -> None:
    """Write swept cases with their expected results, for a device that Python cannot call.

    OP is as in `sweep`; by default, all of ONNX's. The device leaves actual_0.pb, .npy or .hex beside each
    output_0.pb, and `fakelowp check DIR` judges them.
    """
    from fakelowp.profiles import load_profile
    from fakelowp.records import Trait, record_of
    from fakelowp.strategies.catalogue import DEFAULT
    from fakelowp.sweeps.drawing import operators_named
    from fakelowp.sweeps.reports.wording import counted
    from fakelowp.sweeps.vectors import write_vectors

    names = [name for text in operators for name in operators_named(text)] or [
        name for name in DEFAULT if record_of(name).traits and Trait.OWN not in record_of(name).traits
    ]
    loaded = None if profile is None else load_profile(profile)
    count = write_vectors(out, [*dict.fromkeys(names)], loaded, examples, seed, format)
    if as_json:
        common.print_json({"cases": count, "out": out})
    else:
        click.echo(
            f"Wrote {counted(count, 'case')}. To judge the results: fakelowp check {shlex.quote(str(out))}"
        )
