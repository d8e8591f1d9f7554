"""The way by which a name or an error gets into any view."""

from nursery_guard._util.keys import Keys
from nursery_guard._util.text import one_line


def safe_line(text: str, width: int) -> str:
    """One printable line without secrets. A live tree's events, and older traces, may hold some."""
    return one_line(Keys().hide(text), width)
