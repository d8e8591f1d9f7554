"""What is kept of a program's output, with no terminal escapes and no API keys in it."""

import codecs
import io
import re

import trio

from nursery_guard import Session
from nursery_guard._util.keys import Keys

MAX_OUTPUT = 10_000_000
"""Bytes of text."""
STDERR_TAIL = 4000
"""Characters."""
_SHORT = 10_000
"""Up to this many bytes, the partial result is renewed at every write."""

# Each kind's last part is optional, because output can stop in the middle of a sequence.
_SEQUENCES = re.compile(
    r"""\x1b (?:
        \[ [0-?]* [ -/]* [@-~]?       # colours and movements
      | []PX^_] [^\x07\x1b\x9c\n]*    # titles, links and other strings
      | [ -/]* [0-~]?                 # the rest, and the end of a string
    )""",
    re.VERBOSE,
)
_CONTROLS = re.compile(r"[\x07\x08\x0e\x0f\x80-\x9f]")
"""Bell, backspace, the shifts, and the characters that can stand for the start of a sequence."""


def without_escapes(text: str) -> str:
    return _CONTROLS.sub("", _SEQUENCES.sub("", text))


class CapturedOutput:
    """The start of a program's work and the end of its standard error. Each is a sign of life."""

    def __init__(self, session: Session, keys: Keys, stop_at: str | None = None) -> None:
        """The program is stopped if it writes `stop_at` to standard error."""
        self._stop_at = stop_at
        self.saw_stop_text = False
        self._session = session
        self._keys = keys
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._work = io.StringIO()
        self._size = 0
        self._size_last_reported = 0
        self._stderr = b""
        self.running = trio.CancelScope()
        """Cancelled to stop the program, as when there is too much work to keep."""

    @property
    def overflowed(self) -> bool:
        return self._size > MAX_OUTPUT

    @property
    def stderr(self) -> str:
        return self.clean(self._stderr.decode(errors="replace"))[-STDERR_TAIL:]

    def clean(self, text: str) -> str:
        # In this order, since a change of colour can split a key.
        return self._keys.hide(without_escapes(text))

    def take_work(self, chunk: bytes) -> None:
        room = max(0, MAX_OUTPUT - self._size)
        self._work.write(self._decoder.decode(chunk[:room]))
        self._size += len(chunk)
        if self.overflowed:
            self.running.cancel()
        elif 0 < self._size <= _SHORT or self._size > self._size_last_reported * 1.1:
            # Each report is a copy, so only a growing gap between them keeps the cost linear.
            self._size_last_reported = self._size
            work = without_escapes(self._work.getvalue())
            self._session.heartbeat(self._keys.hide_in_unfinished(work))
        else:
            self._session.heartbeat()

    def take_stderr(self, chunk: bytes) -> None:
        # More than is shown, so that a key or an escape that this cuts in two is never shown.
        self._stderr = (self._stderr + chunk)[-8 * STDERR_TAIL :]
        if self._stop_at is not None and self._stop_at.encode() in self._stderr:
            self.saw_stop_text = True
            self.running.cancel()
        self._session.heartbeat()

    def finish(self) -> str:
        """Give all the work, and make it the partial result, in case this end is not a success."""
        work = self.clean(self._work.getvalue() + self._decoder.decode(b"", final=True))
        if work:
            self._session.heartbeat(work)
        return work
