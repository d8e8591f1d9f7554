"""An answer of the caller's own type."""

import json
import re
from typing import Any

from nursery_guard._util.adapters import adapter_for, faults_in_words
from nursery_guard._util.interrupts import call_user

_FENCE = "```"
_LANGUAGE = re.compile(r"\Ajson\w*", re.IGNORECASE)


class InvalidAnswer(Exception):
    """Says what is wrong with it, in words for the model."""


class OutputType:
    """The schema goes in the system prompt, as few servers take `response_format` with tools."""

    def __init__(self, kind: Any) -> None:
        self._adapter = adapter_for(kind)
        self.instructions = (
            "Your last message must be JSON that fits this schema, and nothing else:\n"
            + json.dumps(self._adapter.json_schema(), ensure_ascii=False)
        )

    def parse(self, text: str) -> Any:
        """Read the text, or the code block in it, since models like to put JSON in one."""
        from pydantic import ValidationError

        is_bare = text.lstrip().startswith(("{", "[", '"'))
        if not is_bare and text.count(_FENCE) >= 2:
            block = text.partition(_FENCE)[2].rpartition(_FENCE)[0]
            text = _LANGUAGE.sub("", block)
        try:
            return call_user(self._adapter.validate_json, text)
        except ValidationError as error:
            raise InvalidAnswer(faults_in_words(error)) from None
