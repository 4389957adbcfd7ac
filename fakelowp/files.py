"""Reading text however it was saved, and writing files atomically."""

import hashlib
import io
import os
import re
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fakelowp.errors import Error

MAX_TOML_BYTES = 16 * 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def user_path(given: str | os.PathLike[str]) -> Path:
    """Expands `~` and `~user` as a shell does, which leaves the name alone if there is no such user."""
    return Path(os.path.expanduser(given))


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a file")
        if path.stat().st_size > limit:
            raise Error(f"{path} is larger than the limit of {limit // 2**20:,} MiB")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    refuse_lfs_pointer(data, path)
    return data


def file_sha256(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def refuse_lfs_pointer(start: bytes, path: Path) -> None:
    if start.startswith(b"version https://git-lfs."):
        raise Error(f"{path} is only a Git LFS pointer; `git lfs pull` fetches the file")


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16, UTF-32 or Windows-1252, and makes every line end in LF."""
    import chardet  # which is slow to import

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    return io.TextIOWrapper(io.BytesIO(data), found or "utf-8", "replace").read()


def parse_toml(text: str, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # The line as Python would write it, which shows a no-break space or a curly quote for what it is.
        number = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        lines = text.split("\n")
        line = f": {lines[int(number[1]) - 1]!a:.80}" if number else ""
        raise Error(f"{where} is not valid TOML: {error}{line}") from None


def plain_key(key: str) -> str:
    """A key as it is matched, whatever its letter case, and with `-` for `_`."""
    return key.strip().lower().replace("-", "_")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(decode_text(read_bytes(path, MAX_TOML_BYTES)), str(path))


def check_version(found: object, supported: int, where: object) -> None:
    """Refuses a stored file whose format version this release cannot read."""
    if type(found) is not int or found < 1:
        raise Error(f"{where} has the format version {found!r}; it must be a whole number from 1")
    if found > supported:
        raise Error(
            f"{where} has format version {found}, from a newer fakelowp; "
            f"this one reads up to version {supported}, so upgrade it"
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file beside `path`, which takes its place only if the block succeeds."""
    scratch = path.parent / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise Error(f"cannot write {path}: it is a device or a pipe, which a file would replace")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def write_file(path: Path, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def cache_folder() -> Path:
    """Where compiled kernels and the like are kept. Nothing is written inside the installation."""
    given = os.environ.get("FAKELOWP_CACHE_DIR")
    return user_path(given) if given else default_cache_folder()


def default_cache_folder() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fakelowp"
