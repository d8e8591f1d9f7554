"""Quotas in an SQLite file: one row for each, which holds the rules' state as JSON."""

import contextlib
import json
import os
import sqlite3
import stat
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import trio

from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.text import encodable
from nursery_guard.quota import _rules
from nursery_guard.quota._backend import PATIENCE, Apply, StoreLost, check_format, parse_state
from nursery_guard.quota._error import QuotaError
from nursery_guard.quota._rules import FORMAT, ProcessReport, QuotaState, Verdict

APPLICATION_ID = int.from_bytes(b"NGqu")
"""Marks the file as ours, in its header."""


class SqliteBackend:
    def __init__(self, path: str) -> None:
        self._path = Path(os.path.abspath(os.path.expanduser(path)))
        self.label = str(self._path)

    @contextlib.asynccontextmanager
    async def connect(self, name: str) -> AsyncIterator[Apply]:
        database = await run_blocking(self._open_to_write)

        async def apply(message: ProcessReport) -> tuple[QuotaState, Verdict]:
            return await run_blocking(self._apply, database, encodable(name), message)

        try:
            yield apply
        finally:
            with trio.CancelScope(shield=True):
                await run_blocking(database.close)

    async def read(self) -> dict[str, QuotaState]:
        return await run_blocking(self._read)

    def _open(self, mode: str) -> sqlite3.Connection:
        with contextlib.suppress(FileNotFoundError):  # is_dir would hide every other cause too
            if stat.S_ISDIR(self._path.stat().st_mode):
                raise QuotaError(f"the quota store {self.label} is a folder: give a file's path")
        if not self._path.parent.is_dir():
            raise StoreLost(f"the folder of the quota store {self.label} does not exist")
        return sqlite3.connect(
            f"{self._path.as_uri()}?mode={mode}",
            uri=True,
            timeout=PATIENCE,
            isolation_level=None,
            check_same_thread=False,  # each call gets another thread, one at a time
        )

    def _open_to_write(self) -> sqlite3.Connection:
        with self._explained(), contextlib.ExitStack() as on_failure:
            database = on_failure.enter_context(contextlib.closing(self._open("rwc")))
            with _transaction(database):
                if self._is_new(database):
                    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {FORMAT}")
                    database.execute("CREATE TABLE quotas (name TEXT PRIMARY KEY, state TEXT)")
            _switch_to_wal(database)
            database.execute("PRAGMA synchronous = NORMAL")
            on_failure.pop_all()
            return database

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
        self, database: sqlite3.Connection, name: str, message: ProcessReport
    ) -> tuple[QuotaState, Verdict]:
        with self._explained(), _transaction(database):
            check_format(self.label, database.execute("PRAGMA user_version").fetchone()[0])
            row = database.execute("SELECT state FROM quotas WHERE name = ?", [name]).fetchone()
            before = None if row is None else parse_state(self.label, row[0])
            state, verdict = _rules.step(before, message, time.time())
            database.execute("REPLACE INTO quotas VALUES (?, ?)", [name, json.dumps(state)])
        return state, verdict

    def _read(self) -> dict[str, QuotaState]:
        with self._explained():
            if not self._path.exists():
                raise QuotaError(f"there is no quota store at {self.label}")
            with contextlib.closing(self._open("rw")) as database:  # "ro" leaves files behind
                if self._is_new(database):
                    return {}
                rows = database.execute("SELECT name, state FROM quotas").fetchall()
        states = {name: parse_state(self.label, text) for name, text in rows}
        return {name: _rules.advance(state, time.time()) for name, state in states.items()}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:  # locked, full or out of reach
            raise StoreLost(f"cannot use the quota store {self.label}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise QuotaError(f"{self.label} is not a quota store: {error}") from None


@contextlib.contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Take the write lock first, so that nobody changes what is read."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


def _switch_to_wal(database: sqlite3.Connection) -> None:
    """SQLite does not wait for this lock, and processes that start together all want it."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
