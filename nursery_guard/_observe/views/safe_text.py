"""The way by which a name or an error gets into any view."""

import re

from nursery_guard._util.keys import Keys
from nursery_guard._util.text import one_line, printable


def safe_line(text: str, width: int) -> str:
    """One printable line without secrets. A live tree's events, and older traces, may hold some."""
    return one_line(Keys().hide(text), width)


def safe_text(text: str) -> str:
    """The same for a whole text, which keeps its line breaks and tabs."""
    text = Keys().hide(text).replace("\r\n", "\n")
    return re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)
