"""Server-sent events. httpx2's own reader cannot be left early without warnings from trio."""

import codecs


class EventSplitter:
    """Gives the data of each event in a body. A body that is plain JSON is one event."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._is_json: bool | None = None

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
        *line_ends, rest = piece.split(b"\n")
        for line_end in line_ends:
            line = (self._line + line_end).removeprefix(codecs.BOM_UTF8).rstrip(b"\r")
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
