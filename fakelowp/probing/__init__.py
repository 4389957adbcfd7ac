"""Learns a device's arithmetic from its results alone. docs/probe.md is the manual."""

from fakelowp.probing.api import investigate, probe
from fakelowp.probing.report import Report

__all__ = ["Report", "investigate", "probe"]
