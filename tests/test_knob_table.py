"""docs/profiles.md lists the knobs as the code has them. Run this file to rewrite the table."""

import re
from pathlib import Path

from fakelowp.profiles import KNOBS, Arithmetic, Format
from fakelowp.profiles.formats import Scaling

PAGE = Path(__file__).parent.parent / "docs" / "profiles.md"


def values_of(knob):
    if knob.values is Format:
        return "a format"
    if knob.values is Scaling:
        return "a plain or [scaled](devices.md#scaled-formats) format"
    if knob.values is str:
        return "patterns, joined by `\\|`"
    if isinstance(knob.values, range):
        return f"{knob.values.start} to {knob.values.stop - 1}" if knob.values.stop < 2**20 else "0 or more"
    general = knob.values is not bool and KNOBS.get(knob.name.partition("_")[2])
    if general and general.values == knob.values:
        return f"as `{general.name}`"
    return ", ".join(f"`{word}`" for word in (("true", "false") if knob.values is bool else knob.values))


def current_page():
    rows = ["| Knob | Meaning | Values | Default |", "|---|---|---|---|"]
    for name, knob in KNOBS.items():
        default = getattr(Arithmetic(), name)
        shown = "" if default in (None, "") else f"`{str(default).lower()}`"
        rows.append(f"| `{name}` | {knob.meaning} | {values_of(knob)} | {shown} |")
    table = "\n".join(rows)
    return re.sub(
        r"(?s)(?<=<!-- knobs -->\n).*(?=<!-- /knobs -->)", lambda _: f"{table}\n", PAGE.read_text("utf-8")
    )


def test_the_table_is_current():
    assert PAGE.read_text("utf-8") == current_page()


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
