"""Reading profiles from their names and from TOML."""

from dataclasses import replace
from functools import cache, lru_cache
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.files import check_version, parse_toml, plain_key, read_toml, user_path
from fakelowp.profiles.arithmetic import KNOBS, parse_knobs
from fakelowp.profiles.formats import canonical_name, parse_format, parse_operand_format
from fakelowp.profiles.profile import ASSUMED, GRADES, REWRITES, VERSION, Profile, TensorCore
from fakelowp.profiles.tables import parse_table
from fakelowp.records import operator_named

_FOLDER = Path(__file__).parent / "builtin"
_SECTIONS = (
    "version",
    "description",
    "base",
    "rewrites",
    "tensor_core",
    "operators",
    "everywhere",
    "tables",
    "known",
)


@cache
def builtin_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """Splits `head,key=value,...`. The head may hold commas, as a file name can."""
    parts = text.split(",")
    last_of_head = max((i for i, part in enumerate(parts) if part.lower().endswith(".toml")), default=0)
    options = {}
    for part in filter(str.strip, parts[last_of_head + 1 :]):
        key, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals:
            raise Error(f"{part.strip()!r} in {text!r} must be written as name=value")
        if key in options:
            raise Error(f"{key} is set twice in {text!r}")
        options[key] = value
    return ",".join(parts[: last_of_head + 1]).strip(), options


def load_profile(given: str | PathLike[str] | Profile) -> Profile:
    """A profile from `name[,knob=value...]`, where the name is built in or a .toml file."""
    if isinstance(given, Profile):
        return given
    if not isinstance(given, str | PathLike):
        raise Error(f"a profile is a name, a path or a profile object, not {type(given).__name__}")
    name, options = split_options(fspath(given))
    if not name.lower().endswith(".toml"):
        return load_builtin(fspath(given))
    path = user_path(name)
    return _from_document(read_toml(path), name).with_knobs(**options)


@lru_cache(maxsize=256)
def load_builtin(text: str) -> Profile:
    """As load_profile, but never opens a user's file, so it is safe on text found in data."""
    given, options = split_options(text)
    name = "-".join(map(canonical_name, given.replace("_", "-").split("-")))
    if name not in builtin_names():
        raise unknown("profile", given, builtin_names())
    if options:
        return load_builtin(name).with_knobs(**options)
    return _from_document(parse_toml((_FOLDER / f"{name}.toml").read_text("utf-8"), name), name)


def profile_from_toml(text: str, name: str) -> Profile:
    return _from_document(parse_toml(text, name), name)


def _from_document(given: dict[str, Any], name: str) -> Profile:
    where = f"profile {name}"
    if not given:
        raise Error(f"{where} is empty")
    document = _lower_case_keys(given, where)
    check_version(document.get("version", VERSION), VERSION, where)
    for key in document:
        if key not in _SECTIONS and key not in KNOBS:
            raise unknown("key", key, [*_SECTIONS, *KNOBS], where)

    def section(key: str, kind: type) -> Any:
        return _expect(document.get(key, kind()), kind, f"{key} in {where}")

    if "," in section("base", str):
        raise Error(f"base in {where} must be a profile's name alone; write each knob on a line of its own")
    base = load_builtin(section("base", str)) if "base" in document else Profile(name)
    operators = dict(base.operators)
    for key, knobs in section("operators", dict).items():
        place = f"[operators.{key}] of {where}"
        operator = operator_named(key, where)
        operators[operator] = {
            **operators.get(operator, {}),
            **parse_knobs(_expect(knobs, dict, place), place),
        }
    tables = dict(base.tables)
    for key, entries in section("tables", dict).items():
        place, format = f"[tables.{key}] of {where}", parse_format(key)
        for operator, text in _expect(entries, dict, place).items():
            tables[format, operator_named(operator, place)] = parse_table(format, text, place)
    rewrites = tuple(str(rewrite).lower() for rewrite in section("rewrites", list))
    for rewrite in rewrites:
        if rewrite not in REWRITES:
            raise unknown("rewrite", rewrite, REWRITES, where)
    return replace(
        base,
        name=name,
        description=section("description", str),
        knobs={**base.knobs, **parse_knobs({k: v for k, v in document.items() if k in KNOBS}, where)},
        tensor_cores=tuple(_tensor_core(row, where) for row in section("tensor_core", list))
        or base.tensor_cores,
        operators=operators,
        everywhere={
            **base.everywhere,
            **parse_knobs(section("everywhere", dict), f"[everywhere] of {where}"),
        },
        tables=tables,
        rewrites=rewrites if "rewrites" in document else base.rewrites,
        known=_known(section("known", dict), f"[known] of {where}"),  # the base's is about another device
    )


def _known(table: dict[str, Any], where: str) -> dict[str, str]:
    known: dict[str, str] = {}
    for grade, names in _lower_case_keys(table, where).items():
        if grade not in (*GRADES, ASSUMED):
            raise unknown("key", grade, (*GRADES, ASSUMED), where)
        for name in _expect(names, list, f"{grade} in {where}"):
            if known.setdefault(operator_named(str(name), where), grade) != grade:
                raise Error(f"{where} lists {name} under two grades")
    return known


def _tensor_core(given: Any, where: str) -> TensorCore:
    place = f"[[tensor_core]] of {where}"
    row = _lower_case_keys(_expect(given, dict, place), place)
    if "formats" not in row or "accumulator" not in row:
        raise Error(f"{place} needs formats and accumulator")
    formats = _expect(row.pop("formats"), list, f"formats in {place}")
    knobs = parse_knobs(row, place)
    return TensorCore(
        tuple(parse_operand_format(str(each)) for each in formats), knobs.pop("accumulator"), knobs
    )


def _lower_case_keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    lowered = {plain_key(key): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise Error(f"{where} sets one key twice, in different spellings")
    return lowered


def _expect(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        wanted = {"dict": "a table", "list": "a list", "str": "text"}[kind.__name__]
        raise Error(f"{what} must be {wanted}, not {value!r:.60}")
    return value
