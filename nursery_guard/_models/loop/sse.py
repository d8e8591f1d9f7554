"""Server-sent events, as model servers really send them.

httpx2's `EventSource` refuses a stream with the wrong content type. It drops in silence an event
after a byte order mark, a last event with no blank line after it, and an `error:` line.
"""

import codecs


class EventSplitter:
    """Gives the data of each event in a body. A body that is plain JSON is one event."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._is_json: bool | None = None
        self._is_after_cr = False

    @property
    def pending(self) -> int:
        """The bytes that are held for an event which has not ended."""
        return len(self._line) + len(self._data)

    def feed(self, piece: bytes) -> list[str]:
        if self._is_json is None and piece.strip():
            self._is_json = piece.lstrip().startswith(b"{")
        if self._is_json:
            self._data += piece
            return []

        events = []
        if self._is_after_cr:  # a CRLF may be split between two pieces
            piece = piece.removeprefix(b"\n")
        self._is_after_cr = piece.endswith(b"\r")
        *line_ends, rest = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        for line_end in line_ends:
            line = (self._line + line_end).removeprefix(codecs.BOM_UTF8)
            self._line.clear()
            if line.startswith(b"data:"):
                self._data += line.removeprefix(b"data:") + b"\n"
            elif line.startswith(b"error:"):  # not in the standard, but llama.cpp has sent it
                self._data += b'{"error":' + line.removeprefix(b"error:") + b"}\n"
            elif not line:
                events += self._take_event()
        self._line += rest
        return events

    def end(self) -> list[str]:
        """The last event, if no blank line came after it."""
        return self.feed(b"\n") + self._take_event()

    def _take_event(self) -> list[str]:
        data = self._data.decode(errors="replace").strip()
        self._data.clear()
        return [data] if data else []
