"""Runs a case on two backends, judges it, finds where it goes wrong, and records it."""

from fakelowp.checking.api import check
from fakelowp.checking.closeness import assert_close
from fakelowp.checking.compiled_model import compile, run
from fakelowp.checking.defaults import baseline_for, choose_criterion
from fakelowp.checking.failure_dump import make_dump
from fakelowp.checking.first_fault import localise
from fakelowp.checking.programs import require_support, with_fallback
from fakelowp.checking.random_feeds import draw_feeds
from fakelowp.checking.replaying import replay
from fakelowp.checking.sides import examine
from fakelowp.checking.verdict import Result, Verdict

__all__ = [
    "Result",
    "Verdict",
    "assert_close",
    "baseline_for",
    "check",
    "choose_criterion",
    "compile",
    "draw_feeds",
    "examine",
    "localise",
    "make_dump",
    "replay",
    "require_support",
    "run",
    "with_fallback",
]
