"""`fakelowp list`."""

import textwrap
from typing import Any

import click

from fakelowp.cli import common

_TOPICS = ("operators", "profiles", "knobs", "backends")


@click.command("list")
@click.argument("topics", nargs=-1, type=click.Choice(_TOPICS, case_sensitive=False))
@common.library_option
@common.json_option
def command(topics: tuple[str, ...], as_json: bool) -> None:
    """Show operators, profiles, knobs and backends, and which backends are usable here."""
    finders = dict(zip(_TOPICS, (_operators, _profiles, _knobs, _backends), strict=True))
    found = {topic: finders[topic]() for topic in topics or _TOPICS}
    if as_json:
        common.print_json(found)
        return
    for topic, rows in found.items():
        if topic == "operators":
            _print_operators(rows)
        elif topic == "profiles":
            _print_profiles(rows)
        else:
            cells = ([_cell(value) for value in row.values()] for row in rows)
            common.print_table(list(rows[0]), cells, topic.capitalize())


def _cell(value: Any) -> str:
    return ("no", "yes")[value] if isinstance(value, bool) else value


def _print_operators(rows: list[dict[str, Any]]) -> None:
    for key, value, title in (
        ("kind", "swept", "Operators and nets that sweep takes"),
        ("kind", "model", "Further operators that a model may have"),
        ("kind", "custom", "Custom operators"),
        (
            "implementations",
            1,
            "Operators with only one implementation, which the reference and the emulator share",
        ),
    ):
        if names := [row["name"] for row in rows if row[key] == value]:
            click.echo(f"{title}\n{textwrap.indent(textwrap.fill(' '.join(names), 100), '  ')}\n")


def _print_profiles(rows: list[dict[str, Any]]) -> None:
    def known(row: dict[str, Any]) -> str:
        parts = [f"{grade}: {' '.join(row[grade])}" for grade in ("measured", "simulated") if row[grade]]
        return "; ".join([*parts, "the rest assumed" if parts else "all assumed"])

    cells = ([row["name"], row["description"], known(row)] for row in rows)
    common.print_table(["name", "description", "how its operators are known"], cells, "Profiles")


def _operators() -> list[dict[str, Any]]:
    from fakelowp.graph.custom import CUSTOM_OPERATORS
    from fakelowp.library.operator import LibraryOperator
    from fakelowp.records import OPERATORS, Trait
    from fakelowp.strategies import operators

    kinds = {name: "model" for name, each in OPERATORS.all.items() if Trait.PREPARES not in each.traits}
    kinds |= dict.fromkeys(operators(), "swept")
    kinds |= {name: "custom" for name, each in CUSTOM_OPERATORS.items() if isinstance(each, LibraryOperator)}
    counts = {name: each.implementations for name, each in OPERATORS.all.items()}
    return [
        {"name": name, "kind": kinds[name], "implementations": counts.get(name)} for name in sorted(kinds)
    ]


def _profiles() -> list[dict[str, Any]]:
    from fakelowp.profiles import builtin_names, load_builtin
    from fakelowp.profiles.profile import ASSUMED, GRADES

    return [
        {"name": each.name, "description": each.description}
        | {grade: each.graded(grade) for grade in (*GRADES, ASSUMED)}
        for each in map(load_builtin, builtin_names())
    ]


def _knobs() -> list[dict[str, Any]]:
    from fakelowp.profiles import KNOBS

    def values(given: Any) -> str:
        if isinstance(given, range):
            return "a whole number"
        if given is str:
            return "patterns"
        if given is bool:
            return "true, false"
        return ", ".join(given) if isinstance(given, tuple) else "a format"

    return [
        {"name": name, "values": values(knob.values), "meaning": knob.meaning} for name, knob in KNOBS.items()
    ]


def _backends() -> list[dict[str, Any]]:
    from fakelowp.backends import list_backends

    return [listing._asdict() for listing in list_backends()]
