"""Opening what a trace is written to: a file, a pipe, or one of our standard streams."""

import contextlib
import errno
import os
import select
import stat
import sys
from typing import BinaryIO

from nursery_guard._observe.trace.schema import MAX_LINE
from nursery_guard._observe.trace.trace_reading import TraceError, is_cut_off
from nursery_guard._util.files import encoding_of

_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
if sys.platform == "win32":
    _FLAGS |= os.O_BINARY
else:
    import fcntl

    _FLAGS |= os.O_NONBLOCK | os.O_NOCTTY  # else opening a FIFO would wait for a reader


class File:
    """Every method may block, and may raise OSError."""

    def __init__(self, path: str, append: bool) -> None:
        self._append = append
        self._path = os.path.abspath(path)
        self._fd: int | None = None
        try:
            self._fd = _open(path, append)
        except OSError as error:
            # A FIFO's reader may still come, so each write tries again.
            if error.errno != errno.ENXIO or not stat.S_ISFIFO(os.stat(path).st_mode):
                raise

    def write(self, data: bytes | bytearray) -> int:
        """Return how much was written, which is 0 after a short wait for a full pipe."""
        if self._fd is None:
            self._fd = _open(self._path, self._append)
        try:
            return os.write(self._fd, data)
        except BlockingIOError:
            poll = select.poll()
            poll.register(self._fd, select.POLLOUT)
            poll.poll(50)
            return 0

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


def _open(path: str, append: bool) -> int:
    # Opened anew, /dev/stderr would empty the log file that it leads to, and fail for a socket.
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(stream)):
                return os.dup(stream)
    fd = os.open(path, _FLAGS, 0o600)
    try:
        if stat.S_ISREG(os.fstat(fd).st_mode):
            if append:
                _prepare_to_append(path, fd)
            else:
                os.ftruncate(fd, 0)
            with contextlib.suppress(PermissionError):  # not every file system has modes
                os.chmod(path, 0o600)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _prepare_to_append(path: str, fd: int) -> None:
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
