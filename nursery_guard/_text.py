"""Text from models and users, made safe to show."""


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on or hide, line breaks included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str, width: int) -> str:
    """Make it one printable line of at most `width` characters, with an ellipsis if it is cut."""
    words = text.split(maxsplit=width)
    line = printable(" ".join(words)[: width + 1])
    return line if len(line) <= width else line[: width - 1] + "…"
