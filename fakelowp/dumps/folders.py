"""Where dumps go."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fakelowp.errors import Error
from fakelowp.files import user_path

DEFAULT_ROOT = "fakelowp-dumps"


def dump_root() -> Path:
    return user_path(os.environ.get("FAKELOWP_DUMP_DIR") or DEFAULT_ROOT).absolute()


def unique_name(label: str) -> str:
    """A folder name that is safe everywhere, and that no parallel run will pick."""
    safe = re.sub(r"[^A-Za-z0-9_]+", "-", label)[:60].strip("-") or "dump"
    return f"{safe}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:12]}"


def new_folder(label: str) -> Path:
    """Makes an empty folder among the dumps."""
    folder = dump_root() / unique_name(label)
    with _naming_failure(folder):
        folder.mkdir(parents=True)
    return folder


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, which takes the name of `folder` only if the block succeeds."""
    scratch = folder.parent / f".{uuid.uuid4().hex}"
    with _naming_failure(folder):
        scratch.mkdir(parents=True)
        try:
            yield scratch
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _naming_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror or error}") from None
