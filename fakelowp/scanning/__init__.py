"""Where a model breaks under a profile (`scan`), and which nodes to keep in fp32 (`fix`)."""

from fakelowp.scanning.fixing import Fix, fix
from fakelowp.scanning.result import Finding, Scan
from fakelowp.scanning.scanner import scan

__all__ = ["Finding", "Fix", "Scan", "fix", "scan"]
