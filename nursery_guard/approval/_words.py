"""What is read out of free text: a model's reason, and a person's limits."""

import re

from nursery_guard._util.checks import check_type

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


_NUMBERS = {
    word: number
    for words in (
        "two three four five six seven eight nine ten eleven twelve",
        "zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    )
    for number, word in enumerate(words.split(), 2)
}
_REQUEST = re.compile(
    rf"""
    (?<![\w.\-\u2212]) (?<![0-9][,/:])             # not the tail of gpt4, 2.5, gpt-4 or 1,000
    (?: 0*+ (?P<digits>[1-9][0-9]{{0,8}}) | (?P<word>{"|".join(_NUMBERS)}) )
    \s++ (?: parallel(?:en?)? \s++ )?
    (?: (?P<subagents> (?:sub-?)? agent(?:s|en)? ) | (?P<monitors> monitor(?:s|en?)? ) )
    (?!-?\w)
    """,
    re.VERBOSE,
)


def requested_limits(text: str) -> dict[str, int]:
    """Read how many subagents and monitors a person's text asks for, in English or German.

    A count is up to nine digits, or a word from two to twelve. It stands directly before "agents",
    "subagents" or "monitors", perhaps with "parallel" between.

    Returns:
        The first positive count of each, under the keys "subagents" and "monitors", if it has one.
    """
    check_type("text", text, str)
    # Not unicodedata.normalize, whose time is quadratic in a run of combining marks.
    text = text.casefold().replace("u\u0308", "ü").replace("o\u0308", "ö")
    found: dict[str, int] = {}
    for match in _REQUEST.finditer(text):
        count = int(match["digits"]) if match["digits"] else _NUMBERS[match["word"]]
        found.setdefault("subagents" if match["subagents"] else "monitors", count)
    return found
