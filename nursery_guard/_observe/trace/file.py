"""Opening what a trace is written to: a file, a pipe, or one of our standard streams."""

import contextlib
import errno
import os
import select
import stat
import sys

from nursery_guard._observe.trace.appending import prepare_to_append

_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
if sys.platform == "win32":
    _FLAGS |= os.O_BINARY
else:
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
                prepare_to_append(path, fd)
            else:
                os.ftruncate(fd, 0)
            with contextlib.suppress(PermissionError):  # not every file system has modes
                os.chmod(path, 0o600)
    except BaseException:
        os.close(fd)
        raise
    return fd
