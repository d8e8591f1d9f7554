"""Going through a tree in a fixed order, so that a later call can go on from any path."""

import heapq
import stat
from collections.abc import Iterator

import attrs

from nursery_guard._delegation.workspace.folder import Folder, Unreadable
from nursery_guard._delegation.workspace.withheld import Parts
from nursery_guard._util.blocking import stop_if_abandoned

MAX_ENTRIES = 10_000
"""The most that one call looks at."""
MAX_LEVELS = 50
NOT_ENTERED = {".git", ".hg", ".svn", ".venv", "__pycache__", "node_modules"}


@attrs.frozen
class Entry:
    parts: Parts
    is_folder: bool = False
    size: int = 0
    fault: str | None = None
    """Why it cannot be read, or for a folder, why the walk did not go into it."""


def walk(folder: Folder, top: Parts, start: Parts, *, deep: bool) -> Iterator[Entry]:
    """What is in `top` from `start` on, or `top` itself if it is a file.

    The caller must stop once it has more than MAX_ENTRIES, since no more of a folder are kept.
    """

    def listing(parts: Parts) -> list[tuple[str, bool]]:
        def remaining() -> Iterator[tuple[str, bool]]:
            for name, is_link in folder.names(parts):
                stop_if_abandoned()
                if (*parts, name) >= start[: len(parts) + 1]:
                    yield name, is_link

        return heapq.nsmallest(MAX_ENTRIES + 2, remaining())  # one may only lead to `start`

    def visit(parts: Parts, is_link: bool) -> Iterator[Entry]:
        stop_if_abandoned()
        entry, inside = _look(folder, parts), []
        if entry.is_folder and deep and not entry.fault:
            # A link that stays inside leads to a folder that has a path of its own.
            if is_link or parts[-1] in NOT_ENTERED or len(parts) - len(top) >= MAX_LEVELS:
                entry = attrs.evolve(entry, fault="is entered only if given as path")
            else:
                try:
                    inside = listing(parts)
                except Unreadable as error:
                    entry = attrs.evolve(entry, fault=str(error))
        if parts >= start:
            yield entry
        for name, name_is_link in inside:
            yield from visit((*parts, name), name_is_link)

    if stat.S_ISDIR(folder.stat(top).st_mode):
        for name, is_link in listing(top):
            yield from visit((*top, name), is_link)
    else:
        yield _look(folder, top)


def _look(folder: Folder, parts: Parts) -> Entry:
    try:
        status, withheld = folder.look(parts)
    except Unreadable as error:
        return Entry(parts, fault=str(error))
    if stat.S_ISREG(status.st_mode):
        return Entry(parts, size=status.st_size, fault=withheld)
    if stat.S_ISDIR(status.st_mode):
        return Entry(parts, is_folder=True, fault=withheld)
    return Entry(parts, fault="is not a regular file")
