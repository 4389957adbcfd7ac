"""The dumps beside a store, and the cap on what the two may take of the disk."""

import hashlib
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fakelowp.dumps import Dump, read_dump, write_dump
from fakelowp.errors import Error
from fakelowp.sweeps.records import FIXED, Cause, Interruption
from fakelowp.sweeps.store import Store, StoredCause

FOLDER = "dumps"
# Only folders with such names are ever opened or deleted, whatever a store may say.
_OURS = re.compile(r"[A-Za-z0-9_-]{1,60}-night\d+-[0-9a-f]{10}")
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{32}")


class Shelf:
    def __init__(self, store: Store) -> None:
        self._store, self._folder = store, store.path.absolute().parent / FOLDER
        self._sizes: dict[str, int] = {}

    def path(self, cause: Cause) -> Path | None:
        path = self._folder / cause.dump
        return path if _OURS.fullmatch(cause.dump) and path.is_dir() and not path.is_symlink() else None

    def read(self, cause: Cause) -> Dump | None:
        """None if the dump is gone or damaged."""
        path = self.path(cause)
        with suppress(Error):
            return read_dump(path) if path else None
        return None

    def put(self, night: int, cause: Cause, dump: Dump) -> Cause:
        """Call it within the transaction that stores the returned cause."""
        label = re.sub(r"[^A-Za-z0-9_]+", "-", cause.culprit)[:60]
        identity = repr((cause.pair, cause.labels, cause.example, cause.shrunk)).encode()
        name = f"{label}-night{night}-{hashlib.sha256(identity).hexdigest()[:10]}"
        if not (self._folder / name).exists():  # as it does if a sweep died just after writing it
            try:
                write_dump(dump, self._folder, name)
            except Error as error:
                raise Interruption(str(error)) from None
        return replace(cause, dump=name)

    def tidy(self, max_disk: int) -> None:
        """Deletes dumps that nothing refers to, then the least useful until the rest fit."""
        with self._store.transaction():
            room, kept = max_disk - self._store.size, set()
            for row in sorted(self._wanted(), key=_usefulness):
                if row.cause.dump not in kept and (path := self.path(row.cause)) and self._size(path) <= room:
                    room -= self._size(path)
                    kept.add(path.name)
            for path in self._folder.glob("*"):
                if path.name not in kept and (
                    _OURS.fullmatch(path.name) or _HALF_WRITTEN.fullmatch(path.name)
                ):
                    shutil.rmtree(path, ignore_errors=True)
                    self._sizes.pop(path.name, None)

    def forget_old_nights(self, tonight: int, max_disk: int) -> None:
        """History may take half of the cap."""
        nights = self._store.nights()
        newest = {night.key: number for number, night in nights.items()}
        for number, night in nights.items():
            is_over = night.finished or number != newest[night.key]
            if number != tonight and is_over and self._store.size > max_disk // 2:
                with self._store.transaction():
                    self._store.forget_night(number)

    def _wanted(self) -> list[StoredCause]:
        """The open causes, and all those of each plan's newest night."""
        newest = {night.key: number for number, night in self._store.nights().items()}
        recent = [row for night in newest.values() for row in self._store.causes(night)]
        return recent + self._store.causes(stage="open")

    def _size(self, path: Path) -> int:
        if path.name not in self._sizes:
            self._sizes[path.name] = sum(file.lstat().st_size for file in (path, *path.iterdir()))
        return self._sizes[path.name]


def _usefulness(row: StoredCause) -> tuple[object, ...]:
    cause = row.cause
    return cause.status == FIXED, row.stage == "lead", -row.night, cause.example.elements, cause.dump
