"""The keys of a plan, and the checking of their values, whether from a file or the command line."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.files import check_version, plain_key, read_toml

MOST_EXAMPLES = 10**9

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SECONDS |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}

Parse = Callable[[Any], Any]


def _amount(given: Any, units: Mapping[str, int], wanted: str) -> float:
    """A number with a unit, or several such, as in 1h30m."""
    term = r"(\d{1,15}(?:\.\d{1,15})?) ?([a-z]*) ?"
    text = "" if isinstance(given, bool) else str(given).strip().lower()
    terms = re.findall(term, text) if len(text) < 40 and not re.sub(term, "", text) else []
    scales = [units.get(unit) or (units.get(unit[:-1]) if len(unit) > 3 else None) for _, unit in terms]
    if not terms or None in scales or (len(terms) > 1 and not all(unit for _, unit in terms)):
        raise ValueError(wanted)
    total = sum(float(number) * (scale or 0) for (number, _), scale in zip(terms, scales, strict=True))
    if total <= 0:
        raise ValueError(wanted)
    return total


def _whole(least: int, most: int) -> Parse:
    def parse(given: Any) -> int:
        if type(given) is not int or not least <= given <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return given

    return parse


def text(given: Any) -> str:
    if not isinstance(given, str) or not given.strip() or "\0" in given:
        raise ValueError("text")
    return given.strip()


def _texts(given: Any) -> tuple[str, ...]:
    try:
        if texts := tuple(map(text, given if isinstance(given, list | tuple) else [given])):
            return texts
    except ValueError:
        pass
    raise ValueError("a list of one or more texts")


def _flag(given: Any) -> bool:
    if not isinstance(given, bool):
        raise ValueError("true or false")
    return given


def tables(given: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise ValueError("a list of tables, each under a heading in double brackets")
    return given


# What a [[sweep]] table may set for itself.
SWEEP_KEYS: dict[str, Parse] = {
    "operators": _texts,
    "exclude": _texts,
    "backends": _texts,
    "profiles": _texts,
    "against": text,
    "criterion": text,
    "dtype": text,
    "gradients": _flag,
    "examples": _whole(0, MOST_EXAMPLES),
}
PLAN_KEYS: dict[str, Parse] = {
    **SWEEP_KEYS,
    "time": lambda given: _amount(given, _SECONDS, "a time above zero, such as 90s, 45m or 1h30m"),
    "seed": _whole(0, 2**63 - 1),
    "known": text,
    "max_disk": lambda given: int(_amount(given, _BYTES, "a size above zero, such as 500MB or 2GiB")),
    "libraries": _texts,
    "sweep": tables,
}


def fits(pattern: str, *names: str) -> bool:
    """Whether any name fits, in any letter case. `*` stands for any text, and nothing else is special."""
    literal = pattern.lower().replace("[", "[[]").replace("?", "[?]")
    return any(fnmatchcase(name.lower(), literal) for name in names)


def read_versioned(path: Path, supported: int, where: str) -> dict[str, Any]:
    """A TOML file less its version, which is checked first since a newer one may have other keys."""
    document = read_toml(path)
    for key in [key for key in document if key.strip().lower() == "version"]:
        check_version(document.pop(key), supported, where)
    return document


def parse_settings(table: Mapping[str, Any], keys: Mapping[str, Parse], where: str) -> dict[str, Any]:
    parsed = {}
    for key, value in table.items():
        name = plain_key(key)
        if name not in keys:
            raise unknown("key", key, keys, where)
        if name in parsed:
            raise Error(f"{name} is set twice in {where}")
        try:
            parsed[name] = keys[name](value)
        except ValueError as error:
            raise Error(f"{name} in {where} must be {error}, not {value!r:.60}") from None
    return parsed
