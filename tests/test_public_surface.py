"""Pins what users may rely on. Lines may be added to public_surface.txt, but never changed or removed."""

import inspect
import re
from pathlib import Path

import click

import fakelowp
from fakelowp import cli, pytest_plugin

PINNED = Path(__file__).with_name("public_surface.txt")


def describe(path, thing):
    if inspect.ismodule(thing):
        for name in sorted(thing.__all__):
            yield from describe(f"{path}.{name}", getattr(thing, name))
    elif inspect.isfunction(thing):
        signature = inspect.signature(thing)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        yield f"{path}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    else:
        yield path


def quoted(pattern, module):
    """The strings of this form in a module's source, or in a whole package's."""
    file = Path(module.__file__)
    files = file.parent.rglob("*.py") if file.stem == "__init__" else [file]
    return sorted({name for each in files for name in re.findall(f'"({pattern})"', each.read_text("utf-8"))})


def surface():
    yield from describe("fakelowp", fakelowp)
    group = next(each for each in vars(cli).values() if isinstance(each, click.Group))
    context = click.Context(group)
    for name in sorted(group.list_commands(context)):
        for parameter in group.get_command(context, name).params:
            yield f"fakelowp {name} {' '.join(parameter.opts)}"
    yield from (f"pytest {flag}" for flag in quoted(r"--fakelowp-\w+", pytest_plugin))
    yield from (f"${name}" for name in quoted(r"(?:FAKELOWP|OSS)_[A-Z_]+", fakelowp))


def test_the_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
