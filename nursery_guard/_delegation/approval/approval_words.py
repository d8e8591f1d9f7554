"""Reading the reason that a model gives for passing a limit."""

import re

MARKER = "Over-limit reason:"
_MARKED = re.compile(rf"[\s\ufeff]*+{MARKER}")
_FIRST_LINE = re.compile(r"([^\r\n]*)(?:\s*[\r\n])?")


def split_prompt(prompt: str) -> tuple[str, str]:
    """The reason, which is empty if there is none, and the rest."""
    if marked := _MARKED.match(prompt):
        line = _FIRST_LINE.match(prompt, marked.end())
        assert line is not None
        return line[1].strip(), prompt[line.end() :]
    return "", prompt


def split_description(description: str) -> tuple[str, str]:
    """The same, for a monitor."""
    if marked := _MARKED.match(description):
        reason, bar, rest = description[marked.end() :].rpartition("|")
        return (reason if bar else rest).strip(), rest.strip()
    return "", description
