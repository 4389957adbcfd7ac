"""Pins what users may rely on. Lines may be added to public_surface.txt, but never changed or removed."""

import inspect
from pathlib import Path

import click

import fakelowp
from fakelowp import cli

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


def surface():
    yield from describe("fakelowp", fakelowp)
    group = next(each for each in vars(cli).values() if isinstance(each, click.Group))
    context = click.Context(group)
    for name in sorted(group.list_commands(context)):
        for parameter in group.get_command(context, name).params:
            yield f"fakelowp {name} {' '.join(parameter.opts)}"


def test_the_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
