"""Finding the front matter of a Markdown file: the lines between two rules at its top."""

import re
from collections.abc import Sequence

_OPENING = re.compile(r"---[ \t]*+(?:ya?ml[ \t]*+)?")
_CLOSING = re.compile(r"---++[ \t]*+")


def front_matter_end(lines: Sequence[str]) -> int | None:
    """The index of the line that closes the front matter, or None if the first line opens none.

    Raises ValueError if the front matter is not closed.
    """
    if not lines or not _OPENING.fullmatch(lines[0]):
        return None
    for index in range(1, len(lines)):
        if _CLOSING.fullmatch(lines[index]):
            return index
    raise ValueError("the front matter is not closed; end it with a line of ---")
