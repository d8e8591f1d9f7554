"""Reading API keys, and keeping them out of every text that leaves the loop."""

import os
import re
from collections.abc import Iterable

from nursery_guard.config import Provider
from nursery_guard.loop._errors import ProviderError

OPENAI_KEY = "OPENAI_API_KEY"

_HIDDEN = "[API key]"
_SHORTEST = 12
"""A shorter key is a placeholder such as "anything", and hiding it would spoil an answer."""


def read_key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP client would quote it in its error
        raise ProviderError(
            f"The environment variable {variable} has a character that no API key has, "
            "such as a line break."
        )
    return key or None


class Keys:
    """Those of every provider, since a tool can show one provider's key to another's model."""

    def __init__(self, providers: Iterable[Provider]) -> None:
        variables = {OPENAI_KEY, *(each.api_key_env for each in providers if each.api_key_env)}
        keys = {os.environ.get(variable, "").strip() for variable in variables} - {""}
        self._all = sorted(keys, key=len, reverse=True)  # one may be part of another
        self._long = [key for key in self._all if len(key) >= _SHORTEST]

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
        for key in self._all:
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", _HIDDEN, text)
        return text
