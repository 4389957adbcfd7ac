"""Users' text, made safe to show."""

import re

# Control characters, marks that reverse the text after them, and halves of surrogate pairs.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """The text, with the characters that could disguise it spelt out as escapes."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `visible`, for a name, which must not be able to start a line of a report."""
    return visible(text).replace("\n", "\\n")
