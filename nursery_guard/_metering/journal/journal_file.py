"""A journal's SQLite file: its tables, opening it, and its errors in plain words.

A request is stored as two chains of *parts*: its messages, and its other fields, largest first.
Each part names the part before it. So a conversation's next turn adds only its new messages.
"""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from nursery_guard._metering.meter_error import MeterError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"NGjo")
"""Marks the file as ours, in its header."""

_TABLES = [
    """CREATE TABLE parts (
        id INTEGER PRIMARY KEY,
        digest BLOB NOT NULL UNIQUE,  -- of this part and all before it
        parent INTEGER NOT NULL,      -- 0 before a first message, and -1 before a first field
        json TEXT NOT NULL            -- a message, or [name, value]
    )""",
    """CREATE TABLE requests (
        id INTEGER PRIMARY KEY,
        digest BLOB NOT NULL,         -- equal for equal requests
        messages INTEGER NOT NULL,    -- the last part of each chain
        fields INTEGER NOT NULL,
        sample TEXT NOT NULL,         -- a sweep's item, or ''
        position TEXT NOT NULL,       -- the session's id without its root's
        session TEXT NOT NULL,
        run INTEGER NOT NULL,
        model TEXT NOT NULL,
        time REAL NOT NULL,           -- seconds since 1970
        usd REAL,                     -- NULL if it is not known
        input_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        is_stream INTEGER NOT NULL,
        reply BLOB NOT NULL           -- the response's body, compressed with zlib, or empty if cut
    )""",
    "CREATE INDEX requests_by_digest ON requests (digest)",
]


class JournalError(MeterError):
    """A journal cannot be read or written, or an offline run made a request that it lacks.

    The message names the file and the cause. The replies that the journal holds are not harmed.
    """


class JournalLocked(JournalError):
    """Another process is writing. That seldom takes a millisecond."""


def path_of(journal: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(journal)))


def connect(path: Path, *, to_write: bool, patience: float = 0) -> sqlite3.Connection:
    """Open a journal. One that is opened to write is made if it is missing or empty."""
    with explained(path), contextlib.ExitStack() as on_failure:
        if path.is_dir():
            raise JournalError(f"the journal {path} is a folder: give a file's path")
        if to_write:
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)  # SQLite gives its side files the same mode
        elif not path.exists():
            raise JournalError(f"there is no journal at {path}")
        # "ro" would leave side files behind.
        uri = f"{path.as_uri()}?mode=rw"
        database = sqlite3.connect(uri, uri=True, timeout=patience, isolation_level=None)
        on_failure.callback(database.close)
        with database:
            database.execute("BEGIN IMMEDIATE" if to_write else "BEGIN")
            if _is_new(database, path):
                if not to_write:
                    raise JournalError(f"the journal {path} is empty")
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT}")
                for table in _TABLES:
                    database.execute(table)
        if to_write:
            # A commit is then safe from a kill at once, without waiting for the disk.
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
        on_failure.pop_all()
        return database


def _is_new(database: sqlite3.Connection, path: Path) -> bool:
    """Raises unless the file is empty, or is a journal that we can read."""
    [application] = database.execute("PRAGMA application_id").fetchone()
    [version] = database.execute("PRAGMA user_version").fetchone()
    has_tables = database.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
    if application != APPLICATION_ID and (application or has_tables):
        raise JournalError(f"{path} is not a journal: it is another SQLite database")
    if version > FORMAT:
        raise JournalError(
            f"the journal {path} has format {version}, and this version reads only {FORMAT}: "
            "upgrade nursery_guard"
        )
    return not has_tables


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise JournalLocked(
                f"another process holds the lock of the journal {path}. It may be suspended, as "
                "by Ctrl-Z or a debugger: resume it or end it."
            ) from None
        raise JournalError(f"cannot use the journal {path}: {error}") from None
    except (sqlite3.DatabaseError, zlib.error, ValueError, TypeError) as error:
        raise JournalError(f"{path} is damaged, or is not a journal: {error}") from None
