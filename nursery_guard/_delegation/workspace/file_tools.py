"""The three tools as a model sees them, and the checks of their arguments."""

import os
from collections.abc import Callable, Iterable
from typing import Annotated

from nursery_guard import Session
from nursery_guard._delegation.workspace.folder import Folder, Unreadable, spell
from nursery_guard._delegation.workspace.queries import Literal, Search, listing, reading
from nursery_guard._delegation.workspace.withheld import Parts
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected
from nursery_guard.tools import Tool, ToolError

MAX_PATTERN = 500

_GO_ON = "Only to go on from an unfinished answer."


def workspace_tools(folder: str | os.PathLike[str], *, allow: Iterable[str] = ()) -> list[Tool]:
    """Make three read-only tools, `list_files`, `read_file` and `search_files`, for one folder.

    No path or symbolic link leads out of the folder. What is read goes to the model's provider,
    so some files are withheld: those that git ignores, those that usually hold credentials, such
    as `.env` and private keys, and links to either kind. The model sees their names, and is told
    that they are withheld. An SQLite database that is in use is never opened.

    A file may have any size, and is UTF-8, or UTF-16 or UTF-32 with a byte order mark. Invalid
    bytes show as U+FFFD, and a file with a NUL in its first 8,192 bytes is passed over as binary.
    Only regular files are read, so a FIFO cannot block a call.

    A call stops at about 16,000 characters of answer, 10,000 entries or 500,000 searched lines, and
    says how to go on. A search is for literal text of up to 500 characters, so no pattern can hang
    it. `.git`, `.hg`, `.svn`, `.venv`, `__pycache__`, `node_modules`, links to folders and folders
    50 levels down are entered only when they are given as the path.

    A cancelled call returns at once, and its thread stops at the next line or entry.

    Args:
        folder: What the tools may see.
        allow: Files to read even so, as patterns in the syntax of `.gitignore`, relative to the
            folder. A pattern for a folder allows everything in it.

    Returns:
        The tools, for `Toolset(tools=...)`. Each needs `read` access.

    Raises:
        OSError: That is not a readable folder, or this is Windows.
        ValueError: A pattern in `allow` is not valid.

    Example:
        ```python
        toolset = Toolset(root, tools=workspace_tools("."))
        ```
    """
    root = Folder(folder, allow)

    async def list_files(
        session: Session,
        path: str = ".",
        glob: Annotated[str, "A name such as *.py, to find in all subfolders."] = "",
        start: Annotated[str, _GO_ON] = "",
    ) -> str:
        """List a folder of the workspace. Paths are relative to the workspace."""
        top, names, first = root.parse(path), _glob(glob), root.parse(start)
        return await _in_thread(top, lambda: listing(root.for_one_call(), top, names, first))

    async def read_file(
        session: Session,
        path: str,
        line: Annotated[int, "The first line, from 1."] = 1,
        column: int = 1,
        limit: Annotated[int | None, "The most lines."] = None,
    ) -> str:
        """Read a text file of the workspace, with line numbers."""
        file = root.parse(path)
        _check_counts(line=line, column=column, limit=limit)
        return await _in_thread(
            file, lambda: reading(root.for_one_call(), file, line, column, limit)
        )

    async def search_files(
        session: Session,
        text: Annotated[str, "Literal text, not a regular expression."],
        path: str = ".",
        glob: Annotated[str, "Only files with a name such as *.py."] = "",
        ignore_case: bool = False,
        start: Annotated[str, _GO_ON] = "",
        line: Annotated[int, _GO_ON] = 1,
    ) -> str:
        """Find the lines that hold some text, in a file or all through a folder."""
        top, names, first = root.parse(path), _glob(glob), root.parse(start)
        _check_counts(line=line)
        if not 0 < len(text) <= MAX_PATTERN or "\n" in text or "\r" in text:
            raise ToolError(f"text must be part of one line, of 1 to {MAX_PATTERN} characters.")
        search = Search(root.for_one_call(), Literal(text, ignore_case=ignore_case))
        return await _in_thread(top, lambda: search.run(top, names, first, line))

    return [Tool(fn, access={"read"}) for fn in (list_files, read_file, search_files)]


@protected
async def _in_thread(path: Parts, work: Callable[[], str]) -> str:
    try:
        # It changes nothing, so a disk that hangs need not hold up a cancel.
        return await run_blocking(work, abandon=True)
    except Unreadable as error:
        raise ToolError(f"'{spell(path)}' {error}. list_files shows what there is.") from None


def _glob(glob: str) -> str:
    glob = glob.removeprefix("**/")
    if "/" in glob or len(glob) > MAX_PATTERN:
        raise ToolError(
            "glob must be a short pattern for a name, such as *.py. Put folders in path."
        )
    return glob


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ToolError(f"{name} must be 1 or more.")
