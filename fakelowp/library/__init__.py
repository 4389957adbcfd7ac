"""Custom operators and subgraph backends, from a shared library or from Python. See docs/libraries.md."""

from pathlib import Path

from fakelowp.library.loading import load
from fakelowp.library.partitioning import load_partitioned, partition
from fakelowp.library.registration import register_backend, register_operator

# The folder of fakelowp.h, for a compiler's -I.
INCLUDE = Path(__file__).parent / "include"

__all__ = ["INCLUDE", "load", "load_partitioned", "partition", "register_backend", "register_operator"]
