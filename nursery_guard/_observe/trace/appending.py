"""Making a file that already holds a trace ready for more rows."""

import os
import sys
from typing import BinaryIO

from nursery_guard._observe.trace.schema import MAX_LINE
from nursery_guard._observe.trace.trace_reading import TraceError, is_cut_off
from nursery_guard._util.files import encoding_of

if sys.platform != "win32":
    import fcntl


def prepare_to_append(path: str, fd: int) -> None:
    """Make the regular file end with a whole line. `fd` has it open for appending.

    Every appender holds a shared lock until it closes the file. While one is at work, half a row
    at the end is a write that is under way, and must be left alone.
    """
    with open(path, "rb") as file:
        _check_start(path, file.read(1024))
        if _lock(fd, alone=True):
            _mend_last_line(file, fd)
    _lock(fd, alone=False)


def _check_start(path: str, head: bytes) -> None:
    head = head.rstrip(b"\0")
    encoding = encoding_of(head)
    start = head.decode(encoding, "replace").lstrip()
    if not encoding.startswith("utf-8") or start[:1] not in ("", "{"):
        raise TraceError(path, 1, "not a trace in UTF-8, so nothing can be added to it")


def _lock(fd: int, *, alone: bool) -> bool:
    """False if it was asked to be alone, and another appender has the file."""
    try:
        if sys.platform != "win32":
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    except BlockingIOError:
        return False
    except OSError:
        pass  # not every file system has locks
    return True


def _mend_last_line(file: BinaryIO, fd: int) -> None:
    """Remove just what a reader would skip: half a row, or the NULs that a crash can leave."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 1))
    if file.read(1) in (b"", b"\n"):
        return
    file.seek(max(0, size - MAX_LINE))
    last_line = file.read().rpartition(b"\n")[2]
    kept = last_line.rstrip(b"\0")
    if is_cut_off(kept):
        kept = b""
    os.ftruncate(fd, size - len(last_line) + len(kept))
    if kept:
        os.write(fd, b"\n")
