"""Recognising an SQLite database that is in use, without opening it.

When a process closes any descriptor of a file, it loses all its POSIX locks on that file. Another
process then takes itself for the database's last user, and deletes the log that we still write to.
"""

import contextlib
import functools
import os
import stat
import sys

_COMPANIONS = ("-wal", "-shm", "-journal")
# The files that SQLite locks begin so: a database, and the index of its log.
_HEADERS = (b"SQLite format 3\0", (3007000).to_bytes(4, sys.byteorder))


class Databases:
    """The answers for one call of a tool."""

    def in_use(self, name: str, folder: int, status: os.stat_result) -> bool:
        """`name` is a file in the open `folder`."""
        # Its companions give away a database that was opened after this call began.
        related = [
            name.removesuffix(end) if name.endswith(end) else name + end for end in _COMPANIONS
        ]
        if any(os.access(each, os.F_OK, dir_fd=folder) for each in related):
            return True
        return (status.st_dev, status.st_ino) in self._open_here

    @functools.cached_property
    def _open_here(self) -> set[tuple[int, int]]:
        """Reading through a descriptor that is open already leaves the locks alone."""
        found = set()
        with contextlib.suppress(FileNotFoundError):  # as in a sandbox without /proc
            for fd in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):  # closed since, or open for writing only
                    status = os.fstat(fd)
                    if stat.S_ISREG(status.st_mode) and os.pread(fd, 16, 0).startswith(_HEADERS):
                        found.add((status.st_dev, status.st_ino))
        return found
