"""Cutting a stream of server-sent events into frames, without changing a byte of them.

httpx2's `EventSource` gives only the fields of each event, and a caller must get what was sent.
"""

import re

_BLANK_LINE = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class FrameSplitter:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, piece: bytes) -> list[bytes]:
        """The frames that this piece completes, each with the blank line that ends it."""
        searched = max(0, len(self._pending) - 3)
        self._pending += piece
        ends = [match.end() for match in _BLANK_LINE.finditer(self._pending, searched)]
        if not ends:
            return []
        frames = [bytes(self._pending[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
        del self._pending[: ends[-1]]
        return frames

    def rest(self) -> bytes:
        """What has come since the last whole frame."""
        return bytes(self._pending)


def data_of(frame: bytes) -> bytes:
    return b"\n".join(line[5:] for line in frame.splitlines() if line.startswith(b"data:"))
