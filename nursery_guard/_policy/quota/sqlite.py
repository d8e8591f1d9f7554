"""Quotas in an SQLite file: one row for each, which holds the rules' state as JSON.

Only SQLite may open a store that exists. Closing any other descriptor of it would drop this
process's locks on it.
"""

import contextlib
import json
import os
import sqlite3
import stat
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import trio

from nursery_guard._policy.quota import rules
from nursery_guard._policy.quota.backend import (
    PATIENCE,
    Apply,
    QuotaError,
    StoreLocked,
    StoreLost,
    check_format,
    parse_state,
)
from nursery_guard._policy.quota.rules import FORMAT, ProcessReport, QuotaState, Verdict
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.text import encodable

APPLICATION_ID = int.from_bytes(b"NGqu")
"""Marks the file as ours, in its header."""
LOCK_WAIT = 0.5
"""The seconds for which one call waits for the lock. A cancel cannot interrupt that wait."""

_FileIds = list[tuple[int, int] | None]


class SqliteBackend:
    def __init__(self, path: str) -> None:
        self._path = Path(os.path.abspath(os.path.expanduser(path)))
        self.label = str(self._path)

    @contextlib.asynccontextmanager
    async def connect(self, name: str) -> AsyncIterator[Apply]:
        database, files = await run_blocking(self._open_to_write)

        async def apply(message: ProcessReport) -> tuple[QuotaState, Verdict]:
            return await run_blocking(self._apply, database, files, encodable(name), message)

        try:
            yield apply
        finally:
            with trio.CancelScope(shield=True):
                await run_blocking(database.close)

    async def read(self) -> dict[str, QuotaState]:
        return await run_blocking(self._read, abandon=True)

    def _open(self, timeout: float) -> sqlite3.Connection:
        with contextlib.suppress(FileNotFoundError):  # is_dir would hide every other cause too
            if stat.S_ISDIR(self._path.stat().st_mode):
                raise QuotaError(f"the quota store {self.label} is a folder: give a file's path")
        return sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",  # "ro" leaves files behind
            uri=True,
            timeout=timeout,
            isolation_level=None,
            check_same_thread=False,  # each call gets another thread, one at a time
        )

    def _create(self) -> None:
        """Make the file private, if it is missing. SQLite gives its side files the same mode."""
        if not self._path.parent.is_dir():
            raise StoreLost(f"the folder of the quota store {self.label} does not exist")
        with contextlib.suppress(FileExistsError):
            self._file().touch(0o600, exist_ok=False)

    def _file(self, suffix: str = "") -> Path:
        """The store's file, or a side file. SQLite keeps those beside the target of a link."""
        return Path(os.path.realpath(self._path) + suffix)

    def _file_ids(self) -> _FileIds:
        return [_file_id(self._file(suffix)) for suffix in ("", "-wal", "-shm")]

    def _open_to_write(self) -> tuple[sqlite3.Connection, _FileIds]:
        with self._explained(), contextlib.ExitStack() as on_failure:
            self._create()
            opened = _file_id(self._file())
            database = on_failure.enter_context(contextlib.closing(self._open(LOCK_WAIT)))
            with _transaction(database):
                if self._file().stat().st_size == 0:
                    # A deleted store's index, which SQLite would trust while anyone has it open.
                    self._file("-shm").unlink(missing_ok=True)
                if self._is_new(database):
                    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {FORMAT}")
                    database.execute("CREATE TABLE quotas (name TEXT PRIMARY KEY, state TEXT)")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("PRAGMA user_version")  # the first read makes the side files
            files = [opened, *self._file_ids()[1:]]
            on_failure.pop_all()
            return database, files

    def _is_new(self, database: sqlite3.Connection) -> bool:
        """Raises unless the file is empty, or is a store that we can read."""
        [application] = database.execute("PRAGMA application_id").fetchone()
        if application == APPLICATION_ID:
            check_format(self.label, database.execute("PRAGMA user_version").fetchone()[0])
            return False
        if application or database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise QuotaError(f"{self.label} is not a quota store: it is another SQLite database")
        return True

    def _apply(
        self, database: sqlite3.Connection, files: _FileIds, name: str, message: ProcessReport
    ) -> tuple[QuotaState, Verdict]:
        with self._explained():
            # SQLite would go on writing to files that no other process can find.
            if self._file_ids() != files:
                raise StoreLost(f"the quota store {self.label} was deleted or replaced in use")
        with self._explained(), _transaction(database):
            check_format(self.label, database.execute("PRAGMA user_version").fetchone()[0])
            row = database.execute("SELECT state FROM quotas WHERE name = ?", [name]).fetchone()
            before = None if row is None else parse_state(self.label, row[0])
            state, verdict = rules.step(before, message, time.time())
            database.execute("REPLACE INTO quotas VALUES (?, ?)", [name, json.dumps(state)])
        return state, verdict

    def _read(self) -> dict[str, QuotaState]:
        with self._explained():
            if not self._path.exists():
                raise QuotaError(f"there is no quota store at {self.label}")
            with contextlib.closing(self._open(PATIENCE)) as database:
                if self._is_new(database):
                    return {}
                rows = database.execute("SELECT name, state FROM quotas").fetchall()
        states = {name: parse_state(self.label, text) for name, text in rows}
        return {name: rules.advance(state, time.time()) for name, state in states.items()}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:  # locked, full or out of reach
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise StoreLocked(
                    f"another process holds the lock of the quota store {self.label}. It may be "
                    "suspended, as by Ctrl-Z or a debugger: resume it or end it."
                ) from None
            raise StoreLost(f"cannot use the quota store {self.label}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise QuotaError(f"{self.label} is not a quota store: {error}") from None


@contextlib.contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Take the write lock first, so that nobody changes what is read."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


def _file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino
