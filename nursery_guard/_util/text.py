"""Text from models and users, made safe to show."""

import contextlib
import re
import traceback

from nursery_guard._util.exceptions import cause_of, leaves
from nursery_guard._util.keys import Keys

CAUSED_BY = "caused by "
_MOST_CAUSES = 3
_MOST_ERRORS = 10


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on or hide, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(error: BaseException) -> str:
    """An exception's type and text, or for a group, those of the exceptions inside it.

    This never raises, whatever the exception's class does.
    """
    causes = list(dict.fromkeys(map(_describe_one, leaves(error))))
    if len(causes) > _MOST_CAUSES:
        causes[_MOST_CAUSES:] = [f"and {len(causes) - _MOST_CAUSES} more"]
    return "; ".join(causes)


def first_lines(error: BaseException) -> str:
    """A line for each exception in a group, and after it for each that it was raised from."""
    chains: dict[str, None] = {}
    for leaf in leaves(error):
        lines, causes = [first_line(_describe_one(leaf))], [leaf]
        while len(lines) <= _MOST_CAUSES and (cause := cause_of(causes[0])) is not None:
            causes = list(leaves(cause))
            lines += [f"{CAUSED_BY}{first_line(_describe_one(each))}" for each in causes]
        chains["\n".join(lines[: _MOST_CAUSES + 1])] = None
    shown = list(chains)
    if len(shown) > _MOST_ERRORS:
        shown[_MOST_ERRORS:] = [f"and {len(shown) - _MOST_ERRORS} more"]
    return "\n".join(shown)


def first_line(described: str) -> str:
    """An exception's type, with the first line of its message that has text."""
    location = re.match(r'File ".*\n(?: .*\n)*', described)  # a SyntaxError's comes first
    text = described[location.end() if location else 0 :].lstrip()
    return re.sub(r"^([\w.<>]+:)\s+", r"\1 ", text).partition("\n")[0].rstrip()


def _describe_one(error: BaseException) -> str:
    kind = type(error)
    with contextlib.suppress(BaseException):
        text = "".join(traceback.format_exception_only(error)).strip()
        return text.removeprefix(f"{kind.__module__}.")
    with contextlib.suppress(BaseException):
        return f"{kind.__qualname__}: {error!s}"
    return kind.__qualname__


def one_line(text: str, width: int) -> str:
    """Make it one printable line of at most `width` characters, with an ellipsis if it is cut."""
    if len(text) <= width and " " not in text and text.isprintable():
        return text  # as nearly every id is, of which a view has thousands
    words = text.split(maxsplit=width)
    line = printable(" ".join(words)[: width + 1])
    return line if len(line) <= width else line[: width - 1] + "…"


def safe_line(text: str, width: int) -> str:
    """Do as `one_line` does, but hide secrets first, since a cut could halve one."""
    return one_line(Keys().hide(text), width)


def safe_text(text: str) -> str:
    """Make it printable and hide its secrets, but keep its line breaks and tabs."""
    text = Keys().hide(text).replace("\r\n", "\n")
    return re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)


def encodable(text: str) -> str:
    """Spell out lone surrogates, which Python allows and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()


def escape(text: str) -> str:
    """Make it unable to open or close a tag."""
    import html  # its table of entities is slow to load, and the core needs none of it

    return html.escape(text, quote=False)
