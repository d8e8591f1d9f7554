"""Keeping API keys out of the text that comes from a server or a program."""

import os
import re
from collections.abc import Iterable

OPENAI_KEY = "OPENAI_API_KEY"

_HIDDEN = "[API key]"
_SHORTEST = 12
"""A shorter key is a placeholder such as "anything", and hiding it would spoil an answer."""


class Keys:
    """Those in the named variables, and in any other whose name ends in _API_KEY."""

    def __init__(self, variables: Iterable[str]) -> None:
        named = {os.environ.get(variable, "").strip() for variable in (OPENAI_KEY, *variables)}
        others = {os.environ[name].strip() for name in os.environ if name.endswith("_API_KEY")}
        # The longest first, since one may be part of another.
        self._named = sorted(named - {""}, key=len, reverse=True)
        self._long = sorted(
            (k for k in named | others if len(k) >= _SHORTEST), key=len, reverse=True
        )

    def hide(self, text: str) -> str:
        for key in self._long:
            text = text.replace(key, _HIDDEN)
        return text

    def hide_in_unfinished(self, text: str) -> str:
        """A stream can stop in the middle of a key."""
        text = self.hide(text)
        for key in self._long:
            for length in range(len(key) - 1, _SHORTEST // 2, -1):
                if text.endswith(key[:length]):
                    return text[:-length] + _HIDDEN
        return text

    def hide_in_error(self, text: str) -> str:
        """Short keys too, where they stand alone."""
        text = self.hide(text)
        for key in self._named:
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", _HIDDEN, text)
        return text
