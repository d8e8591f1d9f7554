"""From bytes to events, a line at a time."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from nursery_guard import NurseryGuardError
from nursery_guard._observe.trace.decoding import decode, root_id_in
from nursery_guard._observe.trace.schema import MAX_LINE, load
from nursery_guard._util.files import encoding_of
from nursery_guard._util.text import printable
from nursery_guard.events import Event

_CHUNK = 1 << 16
_SPACE = " \t\r\ufeff"
"""Files that were joined end to end have a byte order mark before any line."""


class TraceError(NurseryGuardError):
    """A trace cannot be read past one of its lines. The message names the file, line and cause.

    Attributes:
        path: The file.
        line: The number of the line, counted from 1.
    """

    def __init__(self, path: str, line: int, cause: str) -> None:
        super().__init__(printable(f"{path}: line {line}: {cause}"))
        self.path = path
        self.line = line


class TraceRow(NamedTuple):
    """One row of a trace."""

    event: Event
    root_id: str | None
    """None in a row of an early trace, which records no waits for permits either."""
    traced_apart: bool
    """Whether it opens a tree whose writer did not hear the enclosing tree."""


def read_trace(path: str | os.PathLike[str]) -> Iterator[Event]:
    """Yield a trace's events as they are read, in flat memory.

    It skips blank lines, unknown kinds and columns, your own kinds of event, and a last line that
    a crash cut off or padded with NULs. It takes UTF-8, UTF-16 and UTF-32, CRLF, and a missing
    final newline. A line may have up to 16 MiB, nested up to 100 levels. Types are strict: `"5"`,
    `true`, `NaN` and `-1` are not counts, though `5.0` is. A field that is younger than the trace
    gets its default.

    Args:
        path: A file that `open_trace` wrote.

    Yields:
        The events of `nursery_guard.events`, `Asked`, `Answered` and `EventsLost`.

    Raises:
        TraceError: For any other fault, a newer version of the format included. The events before
            the fault are yielded first.
        OSError: If the file cannot be read.

    Example:
        ```python
        spent = sum(each.usd for each in read_trace("run.jsonl") if isinstance(each, Charged))
        ```
    """
    for row in read_rows(path):
        yield row.event


def read_rows(path: str | os.PathLike[str]) -> Iterator[TraceRow]:
    """Like `read_trace`, with the root's id beside each event."""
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

    def parse(self, data: bytes) -> Iterator[TraceRow]:
        """The rows that `data` completes. Those before a bad line come out before its error."""
        *lines, rest = self._as_utf8(data).split(b"\n")
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        for line in lines:
            if line and (row := self._parse_line(line)):
                yield row
            self._line += 1
        if len(self._unfinished) > MAX_LINE:
            raise self._too_long()

    def finish(self) -> Iterator[TraceRow]:
        """Take what follows the last newline. A crash can leave NULs there, or half a row."""
        if self._head:  # too short to have been looked at
            head = self._head
            self._start_decoding(head)
            yield from self.parse(head)
        line = bytes(self._unfinished).rstrip(b"\0")
        row = None if is_cut_off(line) else self._parse_line(line)
        if row is not None:
            yield row

    def _as_utf8(self, data: bytes) -> bytes:
        if self._head is not None:
            data = self._head = self._head + data
            if len(data) < 4:
                return b""
            self._start_decoding(data)
        return data if self._decoder is None else self._decoder.decode(data).encode()

    def _start_decoding(self, head: bytes) -> None:
        self._head = None
        encoding = encoding_of(head)
        if not encoding.startswith("utf-8"):
            # A bad byte becomes \xNN, which is not JSON, and so is an error of its line.
            self._decoder = codecs.getincrementaldecoder(encoding)("backslashreplace")

    def _parse_line(self, line: bytes) -> TraceRow | None:
        if len(line) > MAX_LINE:
            raise self._too_long()
        try:
            text = line.decode().strip(_SPACE)
            if not text:
                return None
            columns = load(text)
            event = decode(columns)
            if event is None:
                return None
            return TraceRow(event, root_id_in(columns), bool(columns.get("traced_apart")))
        except UnicodeDecodeError:
            cause = "not UTF-8 text"
        except json.JSONDecodeError as error:
            cause = f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
            if b"\0" in line:
                cause = "holds NUL bytes: the file is damaged"
        except ValueError as error:
            cause = str(error)
        raise TraceError(self._path, self._line, cause)

    def _too_long(self) -> TraceError:
        return TraceError(self._path, self._line, f"longer than the limit of {MAX_LINE:,} bytes")


def is_cut_off(line: bytes) -> bool:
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
