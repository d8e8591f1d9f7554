"""Durable, private files, and claims on them that end with their process.

A claim is an exclusive `flock` on the file itself. A writer locks each new version before giving
it its name, and lets the old version go only afterwards, so a claimed name is never seen unlocked.
The same lock tells a temporary file in use from one whose writer was killed.
"""

import contextlib
import errno
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

LIMIT = 256 * 2**20  # bytes
_TOO_LARGE = f"the file is larger than the limit of {LIMIT:,} bytes"
_PREFIX, _SUFFIX = ".writing-", ".tmp"

_claims: dict[Path, int] = {}
_naming = threading.Lock()  # keeps `_claims` in step with which version has each name

if sys.platform == "win32":

    def _lock(fd: int, *, probe: bool) -> None:
        if not probe:
            raise OSError(errno.ENOSYS, "writing delegations needs POSIX file locks")

else:
    import fcntl

    def _lock(fd: int, *, probe: bool) -> None:
        # Probes share, so that one reader never takes another for a writer.
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB if probe else fcntl.LOCK_EX)

    def _disown() -> None:
        """A forked child would otherwise keep its dead parent's work looking alive."""
        global _naming
        _naming = threading.Lock()
        while _claims:
            os.close(_claims.popitem()[1])

    os.register_at_fork(after_in_child=_disown)


def write(path: Path, data: bytes, *, exclusive: bool = False, claim: bool = False) -> None:
    """Put a whole file in place, durably. With `claim`, it stays claimed until `release`."""
    if len(data) > LIMIT:
        raise OSError(errno.EFBIG, _TOO_LARGE, str(path))
    _make_folder(path.parent)
    with _temporary(path.parent) as (file, name), contextlib.ExitStack() as undo:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        held = os.dup(file.fileno())
        undo.callback(os.close, held)
        with _naming:
            (os.link if exclusive else os.replace)(name, path)
            if claim:
                undo.pop_all()
                if path in _claims:
                    undo.callback(os.close, _claims[path])
                _claims[path] = held
    _sync(path.parent)


def release(path: Path) -> None:
    with _naming:
        fd = _claims.pop(path, None)
    if fd is not None:
        os.close(fd)


def is_claimed(file: BinaryIO) -> bool:
    try:
        _lock(file.fileno(), probe=True)
    except BlockingIOError:
        return True
    return False


def open_to_read(path: Path) -> BinaryIO:
    """Raises OSError, also for what would hang a reader or fill its memory."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    if status.st_size > LIMIT:
        raise OSError(errno.EFBIG, _TOO_LARGE, str(path))
    return path.open("rb")


def sweep(folder: Path) -> None:
    """Remove the temporary files of writers that died. What cannot be removed does no harm."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
            with contextlib.suppress(OSError), open_to_read(path) as file:
                if not is_claimed(file):
                    path.unlink()


@contextlib.contextmanager
def _temporary(folder: Path) -> Iterator[tuple[BinaryIO, str]]:
    """A locked file of mode 0600, whose temporary name is gone afterwards."""
    while True:
        fd, name = tempfile.mkstemp(_SUFFIX, _PREFIX, folder)
        try:
            with open(fd, "wb") as file:
                _lock(fd, probe=False)
                if os.path.exists(name):  # or else a sweep came just before the lock
                    yield file, name
                    return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)


def _make_folder(folder: Path) -> None:
    """Unlike `os.makedirs`, this makes every new level private and durable."""
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    try:
        folder.mkdir(0o700, exist_ok=True)
    except FileExistsError:  # which callers would take to mean that an id is in use
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder)) from None
    _sync(folder.parent)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems have no way to sync a folder
            raise
    finally:
        os.close(fd)
