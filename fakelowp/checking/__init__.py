"""Runs a case on two backends, judges it, finds where it goes wrong, and records it."""

from fakelowp.checking.api import check, run
from fakelowp.checking.defaults import baseline_for, choose_criterion
from fakelowp.checking.drawing import draw_feeds
from fakelowp.checking.examining import examine
from fakelowp.checking.finding import Finding, Verdict
from fakelowp.checking.localising import localise
from fakelowp.checking.recording import make_dump
from fakelowp.checking.replaying import replay
from fakelowp.checking.running import require_support, with_fallback

__all__ = [
    "Finding",
    "Verdict",
    "baseline_for",
    "check",
    "choose_criterion",
    "draw_feeds",
    "examine",
    "localise",
    "make_dump",
    "replay",
    "require_support",
    "run",
    "with_fallback",
]
