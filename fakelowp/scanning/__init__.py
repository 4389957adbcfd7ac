"""Where a model breaks under a profile (`scan`), and which nodes to keep in fp32 (`fixing`)."""

from fakelowp.scanning.result import Finding, Scan
from fakelowp.scanning.scanner import scan

__all__ = ["Finding", "Scan", "scan"]
