"""Finding literal text, in time that does not grow with the length of what is sought."""

import bisect
import itertools
import re


class Literal:
    """Text to look for, with or without regard to case."""

    def __init__(self, text: str, *, ignore_case: bool) -> None:
        self._ignore_case = ignore_case
        sought = _fold(text) if ignore_case else text
        self.longest = len(sought)
        """The most characters that a match can have."""
        # `re` finds a plain literal in linear time. With re.IGNORECASE it does not.
        self._search = re.compile(re.escape(sought)).search

    def find(self, text: str) -> tuple[int, int] | None:
        """The start and the end of the first match."""
        searched = _fold(text) if self._ignore_case else text
        match = self._search(searched)
        if match is None:
            return None
        if len(searched) == len(text):
            return match.span()
        # Folding made some characters longer, as it makes ß into ss.
        ends = list(itertools.accumulate(len(_fold(char)) for char in text))
        return bisect.bisect_right(ends, match.start()), bisect.bisect_left(ends, match.end()) + 1


def _fold(text: str) -> str:
    """Turkish pairs its two kinds of i in another way than other languages, so all four match."""
    return text.replace("İ", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i").casefold()
