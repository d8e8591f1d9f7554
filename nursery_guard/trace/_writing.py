"""The observer, and the thread that keeps the disk away from the tree.

An event is encoded at once, so nothing can change under it and the queue is bounded in bytes. What
the disk refuses is tried again from the same byte, so only the file's last line can be torn.
"""

import errno
import logging
import os
import threading
import time

import trio
from trio.lowlevel import enable_ki_protection

from nursery_guard._util.checks import check_type
from nursery_guard._util.text import describe, printable
from nursery_guard.events import Event
from nursery_guard.trace._encoding import encode
from nursery_guard.trace._file import File
from nursery_guard.trace._format import EventsLost

logger = logging.getLogger("nursery_guard")

MAX_QUEUED = 64 << 20
WRITE_EVERY = 0.1
CLOSE_WITHIN = 2.0
_CHUNK = 1 << 20
_UNREAD = (errno.ENXIO, errno.EPIPE)


class Trace:
    """An observer. `lost` counts the events that it has had to drop."""

    def __init__(self, file: File, content: bool) -> None:
        self.lost = 0
        self._file = file
        self._content = content
        self._why = "they were not written fast enough"
        self._time = 0.0
        """Of the latest event, for a row that reports a loss."""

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
            line = encode(event, self._content)
        except Exception as error:
            with self._lock:
                self.lost += 1
                self._why = f"a {type(event).__name__} has no valid row ({describe(error)})"
            return
        with self._lock:
            self._time = event.time
            if self._closed or len(self._queue) >= MAX_QUEUED:
                self.lost += 1
            else:
                if len(self._queue) < _CHUNK <= len(self._queue) + len(line):
                    self._wake.set()
                self._queue += line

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
                self._batch += encode(
                    EventsLost(session_id="", time=self._time, count=count), False
                )

    def _write_batch(self) -> None:
        while chunk := self._batch[:_CHUNK]:
            written = self._file.write(chunk)
            with self._lock:
                del self._batch[:written]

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


class open_trace:
    """Write events to a file: `async with open_trace(path) as trace` gives the observer.

    Entering replaces the file, or raises OSError. Cancelled there, it opens nothing. Leaving waits
    up to two seconds for the disk, even when cancelled, and logs a warning if events were lost.
    With `content`, rows also hold partial results, the words of approvals, and errors in full.
    """

    def __init__(self, path: str | os.PathLike[str], *, content: bool = False) -> None:
        check_type("content", content, bool)
        self._path = os.fsdecode(path)
        self._content = content

    @enable_ki_protection
    async def __aenter__(self) -> Trace:
        await trio.lowlevel.checkpoint()
        self._trace = Trace(File(self._path), self._content)
        return self._trace

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        trace = self._trace
        await trace._close()
        if trace.lost:
            path, why = printable(self._path), printable(trace._why)
            logger.warning("the trace %s lost %d of its events: %s", path, trace.lost, why)
        if error is None:
            await trio.lowlevel.checkpoint_if_cancelled()
