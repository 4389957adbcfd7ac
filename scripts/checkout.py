"""What every Python script here does first."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def use_checkout() -> None:
    """Restarts in .venv, unless another environment is active, and makes `tests` importable."""
    if sys.prefix == sys.base_prefix:
        python = ROOT / ".venv" / "bin" / "python"
        if not python.exists():
            sys.exit("Run scripts/setup dev first.")
        os.execv(python, [str(python), *sys.argv])
    sys.path.insert(0, str(ROOT))
