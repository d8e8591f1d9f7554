"""One run's use of a journal: taking the replies that it holds, and adding new ones.

Invariants:

- A stored reply is taken at most once in a run, and one that the run itself stored is never taken.
- Openings of one file that overlap in a trio thread are one run, so their samples stay apart.
- A reply that was cut to fit a budget is never stored. A row with no reply keeps what it cost.
- Once a write has failed, nothing more is sent, since its reply would be paid for and lost.
"""

import sqlite3
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Container
from pathlib import Path
from typing import TypeVar

import attrs
from trio.lowlevel import RunVar

from nursery_guard import Session
from nursery_guard._metering.journal.differences import first_difference
from nursery_guard._metering.journal.identity import Chain, Identity
from nursery_guard._metering.journal.journal_file import (
    JournalError,
    JournalLocked,
    connect,
    explained,
)
from nursery_guard._metering.prices import Tokens
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable

T = TypeVar("T")

# In seconds.
PATIENCE = 30
"""With another process's lock."""
_RETRY = 0.002

_Unused = dict[str, dict[str, deque[int]]]
"""The rows of equal requests, by sample and then by position, oldest first."""


@attrs.frozen
class Sample:
    """One of several trees that may make equal requests, such as a sweep's item."""

    name: str = ""
    others: Container[str] = ()
    """The samples of this run. Their replies are kept for them."""


@attrs.frozen(kw_only=True)
class JournaledRequest:
    """A request and who makes it, as plain data, which can come from another process."""

    identity: Identity
    model: str
    session_id: str
    run: int
    position: str
    """As `position_of` gives it."""
    sample: Sample

    @classmethod
    def of(
        cls, session: Session, sample: Sample, identity: Identity, model: str
    ) -> "JournaledRequest":
        return cls(
            identity=identity,
            model=model,
            session_id=session.id,
            run=session.run,
            position=position_of(session),
            sample=sample,
        )


@attrs.frozen(kw_only=True)
class StoredReply:
    content: bytes
    """The body of the response, as its caller got it. It is empty if the reply was cut."""
    is_stream: bool
    """Whether that is server-sent events, and not one JSON value."""
    tokens: Tokens
    usd: float | None
    number: int | None = None
    """Its row's, once it has one."""


@protected
@attrs.define(eq=False)
class Journal:
    path: Path
    _database: sqlite3.Connection
    _inode: int
    _unused: dict[tuple[bytes, bool], _Unused] = attrs.Factory(dict)
    """By digest, and by whether they were cut. Each is read before this run stores any."""
    _failure: str | None = None
    openings: int = 0

    @property
    def is_closed(self) -> bool:
        return not self.openings

    async def take(self, request: JournaledRequest, cut: bool = False) -> StoredReply | None:
        """A stored reply that this run has not used: the asker's own, if it had one before.

        With `cut`, it is the record of a reply that was cut to fit a budget.
        """
        if self.is_closed:  # the run is over, for an older subagent that has outlasted it
            return None
        return await _patiently(self.path, lambda: self._take(request, cut))

    def _take(self, request: JournaledRequest, cut: bool) -> StoredReply | None:
        digest, sample = request.identity.digest, request.sample
        if (digest, cut) not in self._unused:
            found: _Unused = {}
            query = (
                "SELECT id, sample, position FROM requests "
                "WHERE digest = ? AND (length(reply) = 0) = ? ORDER BY id"
            )
            for id, name, position in self._database.execute(query, [digest, cut]):
                found.setdefault(name, {}).setdefault(position, deque()).append(id)
            self._unused[digest, cut] = found
        unused, name, position = self._unused[digest, cut], sample.name, request.position
        if name not in unused:
            name = next((other for other in unused if other not in sample.others), name)
        if name not in unused:
            return None
        if position not in unused[name]:
            position = next(iter(unused[name]))

        ids = unused[name][position]
        reply, is_stream, usd, read, cached, written = self._database.execute(
            "SELECT reply, is_stream, usd, input_tokens, cached_tokens, output_tokens "
            "FROM requests WHERE id = ? AND digest = ?",
            [ids[0], digest],
        ).fetchone()
        counts = {"input_tokens": read, "cache_read_tokens": cached, "output_tokens": written}
        stored = StoredReply(
            content=reply and zlib.decompress(reply),
            is_stream=is_stream,
            tokens=Tokens(counts),
            usd=usd,
            number=ids[0],
        )
        ids.popleft()
        if not ids:
            del unused[name][position]
        if not unused[name]:
            del unused[name]
        return stored

    async def put_back(self, request: JournaledRequest, reply: StoredReply) -> None:
        """Its caller never got it, so the next equal request is to have it."""
        assert reply.number is not None
        unused = self._unused[request.identity.digest, not reply.content]
        by_position = unused.setdefault(request.sample.name, {})
        by_position.setdefault(request.position, deque()).appendleft(reply.number)

    async def check_may_send(self, request: JournaledRequest, is_offline: bool) -> None:
        if is_offline:
            with explained(self.path):
                why = "" if self.is_closed else first_difference(self._database, request.identity)
            raise JournalError(
                f"This run is offline, and the journal {self.path} has no reply to this request "
                f"to {request.model}. {why}"
            )
        if self._failure is not None:
            raise JournalError(f"The request was not sent, because {self._failure}")

    async def store(self, request: JournaledRequest, reply: StoredReply) -> None:
        """Once this returns, a kill cannot lose the reply."""
        if self.is_closed:  # an older subagent's request has outlasted the meter's block
            async with open_journal(self.path, to_write=True) as journal:
                return await journal.store(request, reply)
        hide = Keys().hide
        content = hide(reply.content.decode("latin-1")).encode("latin-1")
        identity, tokens = request.identity, reply.tokens
        row = [
            *map(encodable, (hide(request.sample.name), request.position, request.session_id)),
            *(request.run, encodable(request.model), time.time()),
            *(reply.usd, tokens.input, tokens.cached, tokens.output),
            *(reply.is_stream, content and zlib.compress(content, 1)),
        ]

        def write() -> None:
            if self.path.stat().st_ino != self._inode:  # SQLite would write to the lost file
                raise OSError("it was replaced while in use")
            with self._database as database:
                database.execute("BEGIN IMMEDIATE")
                ends = [self._add(chain, hide) for chain in (identity.messages, identity.fields)]
                values = [identity.digest, *ends, *row]
                database.execute(f"INSERT INTO requests VALUES (NULL{', ?' * len(values)})", values)

        try:
            await _patiently(self.path, write)
        except JournalError as error:
            self._failure = str(error)
            raise

    def _add(self, chain: Chain, hide: Callable[[str], str]) -> int:
        """Store the parts that are new. Returns the id of the last part."""
        known, parent = len(chain.texts), chain.start
        while known:
            query = "SELECT id FROM parts WHERE digest = ?"
            if row := self._database.execute(query, [chain.digests[known - 1]]).fetchone():
                [parent] = row
                break
            known -= 1
        for text, digest in zip(chain.texts[known:], chain.digests[known:], strict=True):
            query = "INSERT INTO parts VALUES (NULL, ?, ?, ?)"
            parent = self._database.execute(query, [digest, parent, hide(text)]).lastrowid or 0
        return parent


_open_journals = RunVar[dict[tuple[Path, bool], Journal]]("open journals")


@protected_asynccontextmanager
async def open_journal(path: Path, *, to_write: bool) -> AsyncIterator[Journal]:
    journals = _open_journals.get({})
    _open_journals.set(journals)

    def find_or_connect() -> Journal:
        if (path, to_write) not in journals:
            database = connect(path, to_write=to_write)
            journals[path, to_write] = Journal(path, database, path.stat().st_ino)
        return journals[path, to_write]

    journal = await _patiently(path, find_or_connect)
    journal.openings += 1
    try:
        yield journal
    finally:
        journal.openings -= 1
        if journal.is_closed:
            journals.pop((path, to_write))._database.close()


async def _patiently(path: Path, work: Callable[[], T]) -> T:
    """Do short work in this thread, where it costs least, and wait for a lock without blocking."""
    gives_up_at = time.monotonic() + PATIENCE
    while True:
        try:
            with explained(path):
                return work()
        except JournalLocked:
            if time.monotonic() > gives_up_at:
                raise
        await run_blocking(time.sleep, _RETRY)  # the other process is on the real clock


def position_of(session: Session) -> str:
    """Its place in its tree, which unlike its id is the same in a rerun."""
    return session.id.removeprefix(session.root.id)
