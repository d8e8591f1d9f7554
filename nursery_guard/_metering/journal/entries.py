"""Reading a journal back, one request at a time."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import attrs

from nursery_guard import Usage
from nursery_guard._metering.journal.differences import read_chain
from nursery_guard._metering.journal.journal_file import connect, explained, path_of
from nursery_guard._metering.journal.recording import PATIENCE
from nursery_guard._metering.transcripts import events_of, what_was_said


@attrs.frozen(kw_only=True)
class Entry:
    """One request that a journal holds, with its reply. A secret's value in it is hidden."""

    number: int
    """Its place in the journal, counted from 1."""
    session: str
    """The id of the session that first made the request."""
    run: int
    """Which run of that session it was."""
    model: str
    """The model, as events name it."""
    messages: list[Any]
    """The conversation that was sent, in its API's own form."""
    fields: dict[str, Any]
    """The request's other fields, such as `tools` and `system`."""
    reply: str
    """The text of the reply, without the model's reasoning."""
    calls: list[tuple[str, str]]
    """The reply's tool calls, each as a name and its arguments in JSON."""
    events: list[Any] = attrs.field(repr=False)
    """The reply as the server sent it: the events of a stream, or else one JSON value."""
    usage: Usage
    """What it was charged."""
    unpriced: bool
    """True if its cost is not known. Then `usage.usd` is 0, and does not mean that it was free."""
    time: datetime
    """When the reply ended."""


def read_journal(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """Read a journal's requests, oldest first. Only one is in memory at a time.

    Other processes may be writing to the journal meanwhile.

    Args:
        path: The journal's file.

    Raises:
        JournalError: The file is missing, damaged, no journal, or from a newer version. The
            entries before any damage are given first.

    Example:
        ```python
        for entry in read_journal("run.journal"):
            print(entry.session, entry.usage.usd, entry.reply)
        ```
    """
    file, last = path_of(path), 0
    query = (
        "SELECT id, session, run, model, messages, fields, reply, is_stream, usd, "
        "input_tokens + output_tokens, time FROM requests "
        "WHERE id > ? AND length(reply) > 0 ORDER BY id LIMIT 1"
    )
    with contextlib.closing(connect(file, to_write=False, patience=PATIENCE)) as database:
        while True:
            # A query for each, since an open one would keep writers' logs from being emptied.
            with explained(file):
                rows = database.execute(query, [last]).fetchall()
                if not rows:
                    return
                [(last, session, run, model, messages, fields, reply, is_stream, *rest)] = rows
                usd, tokens, time = rest
                events = events_of(zlib.decompress(reply), is_stream)
                text, calls = what_was_said(events)
                entry = Entry(
                    number=last,
                    session=session,
                    run=run,
                    model=model,
                    messages=read_chain(database, messages),
                    fields=dict(read_chain(database, fields)),
                    reply=text,
                    calls=calls,
                    events=events,
                    usage=Usage(usd or 0, tokens),
                    unpriced=usd is None,
                    time=datetime.fromtimestamp(time, UTC),
                )
            yield entry
