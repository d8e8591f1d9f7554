"""Text from models and users, made safe to show."""

import html
import traceback


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on or hide, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(error: BaseException) -> str:
    """An exception's type and text. Unlike str(), this survives one whose __str__ raises."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return text.removeprefix(f"{type(error).__module__}.")


def one_line(text: str, width: int) -> str:
    """Make it one printable line of at most `width` characters, with an ellipsis if it is cut."""
    words = text.split(maxsplit=width)
    line = printable(" ".join(words)[: width + 1])
    return line if len(line) <= width else line[: width - 1] + "…"


def encodable(text: str) -> str:
    """Spell out lone surrogates, which Python allows and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()


def escape(text: str) -> str:
    """Make it unable to open or close a tag."""
    return html.escape(text, quote=False)
