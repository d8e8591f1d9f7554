"""The observer, and the thread that keeps the disk away from the tree.

An event is encoded at once, so nothing can change under it and the queue is bounded in bytes. What
the disk refuses is tried again from the same byte, so only the file's last line can be torn.
"""

import errno
import os
import threading
import time

import trio

from nursery_guard._observe.trace.encoding import encode
from nursery_guard._observe.trace.file import File
from nursery_guard._observe.trace.headlines import Headlines
from nursery_guard._observe.trace.roots import RootIds
from nursery_guard._observe.trace.schema import EventsLost
from nursery_guard._util.checks import check_type
from nursery_guard._util.extras import check_in_trio
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger
from nursery_guard._util.text import describe, printable
from nursery_guard.events import Event, Opened

MAX_QUEUED = 64 << 20
WRITE_EVERY = 0.1
CLOSE_WITHIN = 2.0
_CHUNK = 1 << 20
_UNREAD = (errno.ENXIO, errno.EPIPE)


@protected
class Trace:
    """An observer. `lost` counts the events that it has had to drop."""

    def __init__(self, file: File, content: bool) -> None:
        self.lost = 0
        self._file = file
        self.wants_content = content
        self._headlines = Headlines()
        self._why = "they were not written fast enough"
        self._root_ids = RootIds()
        self._latest = 0.0, ""
        """The time and the root of the latest event, for a row that reports a loss."""

        self._lock = threading.RLock()  # never held while writing
        self._queue = bytearray()
        self._batch = bytearray()
        """What the thread has taken from the queue, and not yet written."""
        self._noted = 0
        """How many of the lost events a row has been made for."""
        self._batch_has_note = False
        self._closing = self._closed = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="trace writer", daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        try:
            root_id = self._root_ids.of(event)
            kept = event if self.wants_content else self._headlines.shorten(event)
            line = encode(kept, root_id, self.wants_content, self._is_traced_apart(event))
            latest = float(event.time), root_id
        except BaseException as error:  # a user's event may raise anything
            with self._lock:
                self.lost += 1
                self._why = f"a {type(event).__name__} has no valid row ({describe(error)})"
            return
        with self._lock:
            self._latest = latest
            if self._closed or len(self._queue) >= MAX_QUEUED:
                self.lost += 1
            else:
                if len(self._queue) < _CHUNK <= len(self._queue) + len(line):
                    self._wake.set()
                self._queue += line

    def _is_traced_apart(self, event: Event) -> bool:
        """Whether it opens a tree inside one that this observer does not hear.

        Another writer of the same file may hear that tree, and so write these charges again.
        """
        if type(event) is not Opened or event.enclosing_id is None:
            return False
        return self._root_ids.known_root(event.enclosing_id) is None

    def _serve(self) -> None:
        last_round = False
        while not last_round:
            self._wake.wait(WRITE_EVERY)
            self._wake.clear()
            last_round = self._closing
            try:
                self._write_batch()  # whatever the disk refused last time
                self._take_batch()
                self._write_batch()
            except OSError as error:
                self._why = "nobody read it" if error.errno in _UNREAD else str(error.strerror)
        try:
            self._file.close()
        except OSError as error:  # a network disk may report a failed write only now
            logger.warning("a trace may lack its last events: %s", error.strerror)

    def _take_batch(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._batch, self._queue = self._queue, bytearray()
            count, self._noted = self.lost - self._noted, self.lost
            self._batch_has_note = count > 0
            if count:  # a full queue takes nothing more, so the gap is at its end
                when, root_id = self._latest
                gap = EventsLost(session_id="", time=when, count=count)
                self._batch += encode(gap, root_id, content=False)

    def _write_batch(self) -> None:
        while chunk := self._next_chunk():
            written = self._file.write(chunk)
            with self._lock:
                del self._batch[:written]

    def _next_chunk(self) -> bytearray:
        """It ends with a row, so that another process that appends can only come between rows."""
        with self._lock:
            end = self._batch.find(b"\n", _CHUNK) + 1
            return self._batch[: end or None]

    async def _close(self) -> None:
        """Cannot be cancelled. A thread that is stuck in a write ends when that returns."""
        self._closing = True
        self._wake.set()
        deadline = time.monotonic() + CLOSE_WITHIN
        # Not trio.to_thread: a virtual clock would take that wait for idleness, and jump.
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.001)
            await trio.lowlevel.cancel_shielded_checkpoint()
        with self._lock:
            self._closed = True
            self.lost += self._queue.count(b"\n")
            if self._batch:
                self.lost += self._batch.count(b"\n") - self._batch_has_note
            self._queue, self._batch = bytearray(), bytearray()


@protected
class open_trace:
    """Write events to a JSON Lines file. Entering the block gives the observer.

    Open it outside the session, so that it sees the tree's last event. One trace can serve any
    number of trees. It works on a virtual clock too. The value of a variable that looks like a
    secret is written as `[API key]`.

    The observer never waits for the disk and never raises. It puts each row in a queue of 64 MiB,
    which a thread writes out ten times a second. A write that fails goes on later from the same
    byte. When the queue is full, new events are dropped and counted in the observer's `lost`, and
    an `EventsLost` row marks the gap.

    Cancelled on entry, it opens nothing. Leaving waits up to two seconds for the disk, even when
    cancelled. What is still unwritten then counts as lost, and one warning on the `nursery_guard`
    logger gives the number of lost events and the cause.

    Args:
        path: The file, which gets mode 0600. It may be a FIFO, whose reader may come later, or
            `/dev/stderr`, which is always added to.
        content: Also write prompts, replies, partial results, the words of approvals, and errors in
            full. A partial is recorded as it was at the heartbeat. Text and plain JSON data come
            back as themselves. Anything else, and data of over 100,000 characters, is a shortened
            `repr`.
        append: Keep what the file holds, instead of replacing it. Half a row that a crash left
            at its end is removed. Several processes may add to one file on a local disk.

    Raises:
        OSError: On entry, if the file cannot be opened.
        TraceError: On entry with `append`, if the file holds something other than a UTF-8 trace.

    Example:
        ```python
        async with open_trace("run.jsonl") as trace, open_session(observers=[trace]) as root:
            await spawn_subagent(root, work)
        ```
    """

    def __init__(
        self, path: str | os.PathLike[str], *, content: bool = False, append: bool = False
    ) -> None:
        check_type("content", content, bool)
        check_type("append", append, bool)
        self._path = os.fsdecode(path)
        self._content = content
        self._append = append

    async def __aenter__(self) -> Trace:
        check_in_trio("open_trace", "nursery_guard.aio.enter(open_trace(...))")
        await trio.lowlevel.checkpoint()
        self._trace = Trace(File(self._path, self._append), self._content)
        return self._trace

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        trace = self._trace
        await trace._close()
        if trace.lost:
            path, why = printable(self._path), printable(trace._why)
            logger.warning("the trace %s lost %d of its events: %s", path, trace.lost, why)
        if error is None:
            await trio.lowlevel.checkpoint_if_cancelled()
