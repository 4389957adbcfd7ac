import math

import pytest

from fakelowp.pages import number, visible


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (0.012345, "0.0123"),
        (3000, "3,000"),
        (523_456, "5.23e5"),
        (1e-12, "1e-12"),
        (math.inf, "inf"),
    ],
)
def test_number(value, text):
    assert number(value) == text


def test_characters_that_disguise_text_are_spelt_out():
    assert visible("a\x1b[2J\u202eé\ud800\n") == "a\\x1b[2J\\u202eé\\ud800\n"
