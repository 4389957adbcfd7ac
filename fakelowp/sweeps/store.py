"""The SQLite file of results. A task's results and the note that it is done land in one transaction."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fakelowp.errors import Error
from fakelowp.files import check_version
from fakelowp.sweeps.records import Cause, Interruption, Night, Tally, decode, encode

VERSION = 2  # it only adds fields to version 1's records
FILE_NAME = "results.sqlite"
APPLICATION_ID = int.from_bytes(b"FLWP")
_BUSY_SECONDS = 120

_TABLES = (
    "CREATE TABLE nights (id INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT)",
    "CREATE TABLE done (night INTEGER, task TEXT, PRIMARY KEY (night, task)) WITHOUT ROWID",
    "CREATE TABLE tallies (night INTEGER, pair TEXT, operator TEXT, record TEXT,"
    " PRIMARY KEY (night, pair, operator))",
    "CREATE TABLE causes (id INTEGER PRIMARY KEY AUTOINCREMENT, night INTEGER, stage TEXT, record TEXT)",
)

# A lead is yet to be shrunk. When a night ends, what it found is open, for later nights to replay, or closed.
Stage = Literal["lead", "found", "open", "closed"]


class StoredCause(NamedTuple):
    id: int
    night: int
    stage: str
    cause: Cause


@contextmanager
def open_store(folder: Path, create: bool) -> Iterator["Store"]:
    """Whatever goes wrong with the file while it is open becomes an Error that names it."""
    path = folder / FILE_NAME
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
        elif not path.is_file():
            raise Error(f"{folder} holds no {FILE_NAME}; `fakelowp sweep --out DIR` writes one")
    except (OSError, ValueError) as error:
        raise Error(f"cannot use the folder {folder}: {getattr(error, 'strerror', error)}") from None
    try:
        with closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as connection:
            yield Store(path, connection, create)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise _damaged(path, error) from None
        raise Interruption(f"cannot use {path} with SQLite {sqlite3.sqlite_version}: {error}") from None


def _damaged(path: Path, reason: object) -> Error:
    return Error(f"{path} is damaged ({reason}); move it away to start afresh")


class Store:
    def __init__(self, path: Path, connection: sqlite3.Connection, create: bool) -> None:
        self.path, self._connection = path, connection
        connection.text_factory = lambda data: data.decode(errors="replace")
        if create and not self._rows("PRAGMA page_count")[0][0]:
            self._rows("PRAGMA auto_vacuum = FULL")  # so that forgetting nights frees the disk
        with self.transaction(write=create):
            schema = {
                sql for (sql,) in self._rows("SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'")
            }
            if create and not schema:
                schema = set(_TABLES)
                marks = f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {VERSION}"
                for statement in (*_TABLES, *marks):
                    self._rows(statement)
            if self._rows("PRAGMA application_id") != [(APPLICATION_ID,)]:
                raise Error(f"{path} does not hold a sweep's results")
            check_version(self._rows("PRAGMA user_version")[0][0], VERSION, path)
            # A view or a trigger would be code, and could run for ever.
            if schema != set(_TABLES):
                raise _damaged(path, "its tables are not the ones that were written")

    def _rows(self, sql: str, *parameters: Any) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except UnicodeDecodeError as error:
            raise _damaged(self.path, error) from None

    def _records(self, kind: type, keys: tuple[type, ...], sql: str, *parameters: Any) -> list[Any]:
        """Rows of keys of these types, and then a record."""
        rows = self._rows(sql, *parameters)
        try:
            if any(tuple(map(type, row[:-1])) != keys for row in rows):
                raise ValueError("a key has the wrong type")
            return [(*row[:-1], decode(kind, row[-1])) for row in rows]
        except ValueError as error:
            raise _damaged(self.path, error) from None

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        """One writer at a time, which also keeps other sweeps off the dumps."""
        self._rows("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            yield
            self._connection.commit()
        finally:
            self._connection.rollback()

    @contextmanager
    def lock(self, key: str, say: Callable[[str], None]) -> Iterator[None]:
        """Waits until no other process runs this plan here. The lock dies with its process."""
        with closing(sqlite3.connect(self.path.with_name(f".lock-{key}"), 0.5, isolation_level=None)) as lock:
            waiting = False
            while True:
                try:
                    lock.execute("PRAGMA journal_mode = OFF")
                    lock.execute("BEGIN EXCLUSIVE")
                    break
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorname != "SQLITE_BUSY":
                        raise
                    if not waiting:
                        say(f"the same sweep is running in {self.path.parent}; waiting for it to end")
                    waiting = True
            yield

    @property
    def size(self) -> int:
        return self._rows("PRAGMA page_count")[0][0] * self._rows("PRAGMA page_size")[0][0]

    def nights(self) -> dict[int, Night]:
        return dict(self._records(Night, (int,), "SELECT id, record FROM nights ORDER BY id"))

    def save_night(self, night: Night, number: int | None = None) -> int:
        self._rows(f"PRAGMA user_version = {VERSION}")  # every run writes a night first
        self._rows("INSERT OR REPLACE INTO nights VALUES (?, ?)", number, encode(night))
        return self._rows("SELECT last_insert_rowid()")[0][0]

    def forget_night(self, number: int) -> None:
        """Its open causes stay."""
        self._rows("DELETE FROM nights WHERE id = ?", number)
        self._rows("DELETE FROM tallies WHERE night = ?", number)
        self._rows("DELETE FROM causes WHERE night = ? AND stage != 'open'", number)
        self.forget_tasks(number)

    def is_done(self, night: int, task: str) -> bool:
        return bool(self._rows("SELECT 1 FROM done WHERE night = ? AND task = ?", night, task))

    def mark_done(self, night: int, task: str) -> None:
        self._rows("INSERT INTO done VALUES (?, ?)", night, task)

    def forget_tasks(self, night: int) -> None:
        self._rows("DELETE FROM done WHERE night = ?", night)

    def tallies(self, night: int) -> dict[tuple[str, str], Tally]:
        sql = "SELECT pair, operator, record FROM tallies WHERE night = ? ORDER BY pair, operator"
        return {
            (pair, operator): tally for pair, operator, tally in self._records(Tally, (str, str), sql, night)
        }

    def add_tally(self, night: int, pair: str, operator: str, tally: Tally) -> None:
        sql = "SELECT record FROM tallies WHERE night = ? AND pair = ? AND operator = ?"
        total = sum((earlier for (earlier,) in self._records(Tally, (), sql, night, pair, operator)), tally)
        self._rows("INSERT OR REPLACE INTO tallies VALUES (?, ?, ?, ?)", night, pair, operator, encode(total))

    def causes(self, night: int | None = None, stage: Stage | None = None) -> list[StoredCause]:
        sql = (
            "SELECT * FROM causes WHERE night = coalesce(?, night) AND stage = coalesce(?, stage) ORDER BY id"
        )
        return [StoredCause(*row) for row in self._records(Cause, (int, int, str), sql, night, stage)]

    def add_cause(self, night: int, stage: Stage, cause: Cause) -> None:
        self._rows("INSERT INTO causes VALUES (NULL, ?, ?, ?)", night, stage, encode(cause))

    def remove_cause(self, id: int) -> None:
        self._rows("DELETE FROM causes WHERE id = ?", id)

    def close_cause(self, id: int) -> None:
        self._rows("UPDATE causes SET stage = 'closed' WHERE id = ?", id)
