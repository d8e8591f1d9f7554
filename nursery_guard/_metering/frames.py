"""Cutting a stream of server-sent events into frames, without changing a byte of them.

httpx2's `EventSource` gives only the fields of each event, and a caller must get what was sent. It
also refuses a stream with the wrong content type, and drops in silence an event after a byte order
mark, a last event with no blank line after it, and an `error:` line.
"""

import codecs
import re

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r")
_BLANK_LINE_WITHOUT_CR = re.compile(rb"\n\n")
"""This is found several times faster."""
_DATA = re.compile(rb"\ndata:([^\n]*)")


class FrameSplitter:
    def __init__(self) -> None:
        self._pending = bytearray()

    @property
    def pending(self) -> int:
        """The bytes that are held for a frame which has not ended."""
        return len(self._pending)

    def feed(self, piece: bytes) -> list[bytes]:
        """The frames that this piece completes, each with the blank line that ends it."""
        searched = max(0, len(self._pending) - 3)
        self._pending += piece
        has_cr = self._pending.find(b"\r", searched) >= 0
        blank_line = _BLANK_LINE if has_cr else _BLANK_LINE_WITHOUT_CR
        ends = [match.end() for match in blank_line.finditer(self._pending, searched)]
        if not ends:
            return []
        frames = [bytes(self._pending[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
        del self._pending[: ends[-1]]
        return frames

    def rest(self) -> bytes:
        """What has come since the last whole frame."""
        return bytes(self._pending)


def data_of(frame: bytes) -> bytes:
    frame = frame.removeprefix(codecs.BOM_UTF8)
    if frame.startswith(b"error:"):  # not in the standard, but llama.cpp has sent it
        return b'{"error":%b}' % frame.removeprefix(b"error:")
    return b"\n".join(_DATA.findall(b"\n" + frame.replace(b"\r", b"\n")))
