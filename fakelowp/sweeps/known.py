"""The file of known failures, which keep the exit status at 0."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from datetime import date
from pathlib import Path

import tomli_w

from fakelowp.checking import Verdict
from fakelowp.errors import Error
from fakelowp.files import MAX_TOML_BYTES, decode_text, read_bytes, write_file
from fakelowp.sweeps.records import Cause
from fakelowp.sweeps.settings import fits, parse_settings, read_versioned, tables, text
from fakelowp.sweeps.symptoms import released_symptom

VERSION = 1


@dataclass(frozen=True)
class Known:
    """Patterns, in which `*` stands for any text. A failure must fit them all."""

    backend: str = "*"
    operator: str = "*"
    cause: str = "*"
    reason: str = "no reason given"

    def covers(self, cause: Cause, signs: Sequence[str]) -> bool:
        return (
            fits(self.backend, cause.pair, cause.pair.partition(" vs ")[0])
            and fits(self.operator, cause.culprit, cause.example.operator)
            and fits(self.cause, cause.verdict, *signs)
        )


def marked(cause: Cause, known: Sequence[Known]) -> Cause:
    """Settings are rival names for one fault, so any will do. Each symptom may be a fault of its own."""
    needed = [cause.signs] if cause.is_explained else [[sign] for sign in cause.signs]
    if cause.verdict != Verdict.WRONG_ANSWER:
        needed = [[*signs, released_symptom(cause.verdict, cause.example.headline)] for signs in needed]
    reasons = [next((entry.reason for entry in known if entry.covers(cause, signs)), "") for signs in needed]
    return replace(cause, known=reasons[0] if reasons and all(reasons) else "")


def read_known(path: Path) -> list[Known]:
    where = f"the file of known failures {path}"
    document = parse_settings(read_versioned(path, VERSION, where), {"failure": tables}, where)
    keys = {each.name: text for each in fields(Known)}
    entries = [parse_settings(each, keys, f"[[failure]] of {where}") for each in document.get("failure", [])]
    if any(entry.keys() <= {"reason"} for entry in entries):
        raise Error(
            f"a [[failure]] of {where} names no backend, operator or cause, and would hide everything"
        )
    return [Known(**entry) for entry in entries]


def add_known(path: Path, causes: Sequence[Cause]) -> None:
    """Appends entries, and leaves what is there, comments included."""
    parts = [decode_text(read_bytes(path, MAX_TOML_BYTES)) if path.exists() else f"version = {VERSION}"]
    for cause in causes:
        for sign in cause.labels:
            entry = Known(cause.pair, cause.culprit, sign, f"accepted on {date.today()}")
            parts.append(f"[[failure]]\n{tomli_w.dumps(asdict(entry))}")
    write_file(path, "\n\n".join(part.strip() for part in parts) + "\n")
