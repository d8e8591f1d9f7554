"""A text file of any size, a piece at a time."""

import io
from collections.abc import Generator
from typing import BinaryIO

from nursery_guard._delegation.workspace.folder import Unreadable
from nursery_guard._util.blocking import stop_if_abandoned
from nursery_guard._util.files import encoding_of

PIECE = 4000
"""Characters."""
_BLOCK = 1 << 16
_FEW = 1000
"""So few lines are quicker to pass one at a time."""


def pieces(file: BinaryIO, line: int = 1, column: int = 1) -> Generator[tuple[int, int, str]]:
    """The lines from that place on, with long ones in pieces, each after its line and column.

    Any kind of line end becomes a newline, and bytes that are not valid become U+FFFD.
    """
    head = file.read(8192)
    encoding = encoding_of(head)
    is_unmarked = encoding.endswith(("-le", "-be"))  # a guess from NULs, which any binary file has
    if is_unmarked or "\0" in head.decode(encoding, "replace"):
        raise Unreadable("is binary, or UTF-16 without a byte order mark")
    file.seek(0)
    with io.TextIOWrapper(file, encoding, "replace") as text:
        number, at = 1, 1
        while piece := text.readline(_size(column - at if number == line else 0)):
            stop_if_abandoned()
            if (number, at) >= (line, column):
                yield number, at, piece
            number, at = (number + 1, 1) if piece[-1] == "\n" else (number, at + len(piece))
            # So many characters cannot hold all the line ends that are still to be passed.
            while line - number > _FEW:
                block = text.read(min(line - number - 1, _BLOCK))
                if not block:
                    return
                stop_if_abandoned()
                number += block.count("\n")


def _size(columns_to_pass: int) -> int:
    return columns_to_pass if 0 < columns_to_pass < PIECE else PIECE
