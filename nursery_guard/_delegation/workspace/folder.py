"""The confinement. Nothing else in this package opens a file for a model.

A path is first resolved, and refused if it then lies outside. It is then opened one name at a time
without following any link, so that a link made in between cannot lead out either.
"""

import contextlib
import copy
import errno
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from nursery_guard._delegation.workspace.withheld import Allowed, Parts, Withheld
from nursery_guard._util.text import printable
from nursery_guard.tools import ToolError

MAX_PATH = 4096

_ESCAPE = re.compile(r"\\(?:[\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
_OUTSIDE = "leads outside the workspace"
_BAD_LINK = "is a link that cannot be followed"
_CAUSES = {errno.ENOENT: "does not exist", errno.ENOTDIR: "does not exist", errno.ELOOP: _BAD_LINK}


class Unreadable(Exception):
    """Its text follows a path, and tells nothing of what is outside."""


class Folder:
    def __init__(self, path: str | os.PathLike[str], allow: Iterable[str]) -> None:
        if sys.platform == "win32":
            raise OSError("the workspace tools do not work on Windows")
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            raise type(error)(
                f"cannot use {str(path)!r} as a workspace: {error.strerror}"
            ) from None
        self._real, self._given = Path(os.path.realpath(path)), Path(os.path.abspath(path))
        self._allowed = Allowed(allow)
        self._withheld = Withheld(self._real, self._allowed)

    def for_one_call(self) -> "Folder":
        """A copy that remembers nothing of the disk."""
        fresh = copy.copy(self)
        fresh._withheld = Withheld(self._real, self._allowed)
        return fresh

    def parse(self, path: str) -> Parts:
        """A model's path. This does not look at the disk, so a refusal says nothing about it."""
        if len(path) > MAX_PATH:
            raise ToolError(f"A path may have {MAX_PATH} characters at most.")
        path = _unspell(path)
        try:
            if b"\0" in os.fsencode(path):
                raise ValueError
        except ValueError:
            raise ToolError("That path holds a character that no file name can.") from None
        normal = Path(os.path.normpath(path))
        if not normal.is_absolute():
            if ".." not in normal.parts:
                return normal.parts
        else:
            for root in (self._given, self._real):
                if normal.is_relative_to(root):
                    return normal.relative_to(root).parts
        raise ToolError(f"That path {_OUTSIDE}. Give one relative to it, such as '.'.")

    def stat(self, parts: Parts) -> os.stat_result:
        with self._reach(parts) as (_, _, status):
            return status

    def look(self, parts: Parts) -> tuple[os.stat_result, str | None]:
        """Its status, and the reason if it is withheld."""
        with self._reach(parts) as (_, real, status):
            return status, self._withheld.why(parts, real, status)

    def names(self, parts: Parts) -> Iterator[tuple[str, bool]]:
        """Each name in a folder, in no order, and whether it is a link."""
        with self._reach(parts) as (parent, real, _), contextlib.ExitStack() as stack:
            fd = _open(real[-1] if real else ".", parent, os.O_DIRECTORY)
            stack.callback(os.close, fd)
            for entry in stack.enter_context(os.scandir(fd)):
                yield entry.name, entry.is_symlink()

    @contextlib.contextmanager
    def open(self, parts: Parts) -> Iterator[BinaryIO]:
        with self._reach(parts) as (parent, real, status):
            _check_regular(status)  # merely opening a device or a FIFO has effects
            if reason := self._withheld.why(parts, real, status):
                raise Unreadable(reason)
            if self._withheld.is_open_database(real[-1], parent, status):
                raise Unreadable("is part of a database that is in use")
            with open(real[-1], "rb", opener=lambda name, _: _open(name, parent)) as file:
                _check_regular(os.fstat(file.fileno()))
                if reason := self._withheld.why_by_content(real, file.fileno()):
                    raise Unreadable(reason)
                yield file

    @contextlib.contextmanager
    def _reach(self, parts: Parts) -> Iterator[tuple[int, Parts, os.stat_result]]:
        """The open folder that holds it, its real path, and its status. Rewords any OSError."""
        try:
            real = self._resolve(parts)
            *folders, name = real or (".",)
            fd = os.open(self._real, os.O_RDONLY | os.O_DIRECTORY)
            try:
                for folder in folders:
                    above, fd = fd, _open(folder, fd, os.O_DIRECTORY)
                    os.close(above)
                status = os.stat(name, dir_fd=fd, follow_symlinks=False)
                if stat.S_ISLNK(status.st_mode):
                    raise Unreadable(_BAD_LINK)
                yield fd, real, status
            finally:
                os.close(fd)
        except OSError as error:
            cause = _CAUSES.get(error.errno or 0, f"cannot be read ({error.strerror})")
            raise Unreadable(cause) from None

    def _resolve(self, parts: Parts) -> Parts:
        try:
            return Path(os.path.realpath(self._real.joinpath(*parts))).relative_to(self._real).parts
        except ValueError:
            raise Unreadable(_OUTSIDE) from None
        except RecursionError:
            raise Unreadable(_BAD_LINK) from None


def spell(parts: Parts) -> str:
    """A path as a model reads and writes it. Every name has a spelling of one printable line."""
    return printable("/".join(parts).replace("\\", "\\\\")) or "."


def _unspell(path: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), path)


def _open(name: str, parent: int, flags: int = 0) -> int:
    flags |= os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    return os.open(name, flags, dir_fd=parent)


def _check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise Unreadable("is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("is not a regular file")
