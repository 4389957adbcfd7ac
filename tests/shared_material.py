"""Finds the specs' goldens, which lie beside a developer's checkout and are not part of it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def require(present, reason):
    """Skips a test that lacks something, except in CI, where nothing may be lacking."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_path(*parts):
    path = SHARED.joinpath(*parts)
    require(path.exists(), f"needs ../shared/{'/'.join(parts)}")
    return path
