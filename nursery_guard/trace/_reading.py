"""From bytes to events, a line at a time."""

import codecs
import json
import os
import re
from collections.abc import Iterator

from nursery_guard import NurseryGuardError
from nursery_guard._util.files import marked_encoding
from nursery_guard._util.text import printable
from nursery_guard.events import Event
from nursery_guard.trace._decoding import decode
from nursery_guard.trace._format import MAX_LINE, load

_CHUNK = 1 << 16
_SPACE = " \t\r\ufeff"
"""Files that were joined end to end have a byte order mark before any line."""


class TraceError(NurseryGuardError):
    """The trace at `path` cannot be read past `line`, which counts from 1."""

    def __init__(self, path: str, line: int, cause: str) -> None:
        super().__init__(printable(f"{path}: line {line}: {cause}"))
        self.path = path
        self.line = line


def read_trace(path: str | os.PathLike[str]) -> Iterator[Event]:
    """Yield a trace's events, skipping unknown kinds and a last line that a crash cut off.

    Any other fault raises TraceError, after the events before it. The file may raise OSError.
    """
    parser = Parser(path)
    with open(path, "rb", buffering=0) as file:
        while data := file.read(_CHUNK):
            yield from parser.parse(data)
    yield from parser.finish()


class Parser:
    """Takes a trace in pieces of any size. It is of no use after an error."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fsdecode(path)
        self._line = 1
        self._unfinished = bytearray()
        self._head: bytes | None = b""
        """The first bytes, until there are enough to tell the encoding."""
        self._decoder: codecs.IncrementalDecoder | None = None

    def feed(self, data: bytes) -> list[Event]:
        """The events of the lines that `data` completes."""
        return list(self.parse(data))

    def parse(self, data: bytes) -> Iterator[Event]:
        """Like `feed`, but the events before a bad line come out before its error."""
        *lines, rest = self._as_utf8(data).split(b"\n")
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        for line in lines:
            if (event := self._event(line)) is not None:
                yield event
            self._line += 1
        if len(self._unfinished) > MAX_LINE:
            raise self._too_long()

    def finish(self) -> Iterator[Event]:
        """Take what follows the last newline. A crash can leave NULs there, or half a row."""
        if self._head:  # too short to have been looked at; NULs at the end do no harm
            yield from self.parse(b"\0" * 4)
        line = bytes(self._unfinished).rstrip(b"\0")
        if not _is_cut_off(line) and (event := self._event(line)) is not None:
            yield event

    def _as_utf8(self, data: bytes) -> bytes:
        if self._head is not None:
            data = self._head = self._head + data
            if len(data) < 4:
                return b""
            self._head = None
            if encoding := marked_encoding(data):
                # A bad byte becomes \xNN, which is not JSON, and so is an error of its line.
                self._decoder = codecs.getincrementaldecoder(encoding)("backslashreplace")
        return data if self._decoder is None else self._decoder.decode(data).encode()

    def _event(self, line: bytes) -> Event | None:
        if len(line) > MAX_LINE:
            raise self._too_long()
        try:
            text = line.decode().strip(_SPACE)
            return decode(load(text)) if text else None
        except UnicodeDecodeError:
            cause = "not UTF-8 text"
        except json.JSONDecodeError as error:
            cause = f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
            if b"\0" in line:
                cause = "holds NUL bytes: the file is damaged, or UTF-16 with no byte order mark"
        except ValueError as error:
            cause = str(error)
        raise TraceError(self._path, self._line, cause)

    def _too_long(self) -> TraceError:
        return TraceError(self._path, self._line, f"longer than the limit of {MAX_LINE:,} bytes")


def _is_cut_off(line: bytes) -> bool:
    """Whether it is the start of a JSON object, with no fault before its last token."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(line).strip(_SPACE)
        load(text)
    except json.JSONDecodeError as error:
        in_text = error.msg.startswith("Unterminated string")
        in_token = re.fullmatch(r"[\w.+\\-]*", text[error.pos :]) is not None
        return text.startswith("{") and (in_text or in_token)
    except ValueError:
        pass
    return False
