"""What a trace without content keeps of an error.

Later lines tend to quote input or a program's output, and a provider's words can quote a prompt.
So an error keeps the first lines only, and each of those ends where a provider's words begin.
"""

import re
from collections import deque

import attrs

from nursery_guard._util.keys import Keys
from nursery_guard._util.text import first_line
from nursery_guard.events import Closed, Ended, Event, FellBack, Requested

MAX_HEADLINE = 300
_REMEMBERED = 200
_ENOUGH_TO_RECOGNISE = 16
"""Characters."""

_STATUS = r"HTTP \d{3}(?:, [\w.-]{1,60})?"
_BEFORE_QUOTE = re.compile(rf"{_STATUS}(?=: )|(?:Error code|status_code): \d{{3}}")
"""How this library, the official SDKs and pydantic-ai introduce a provider's words."""
_OUR_WORDS = re.compile(
    rf"(?:it asks for a wait of \d+ s\. )?{_STATUS}|cancelled$"
    r"|(?:the stream ended|the server (?:cut|sent)|it (?:sent|stopped|was cut)|its answer) [^:]*"
    r"|(?:(?:Connect|Read|Write|Pool|Proxy|RemoteProtocol)(?:Error|Timeout)|_Overrun)\b.*"
    r"|[\w.]{1,60}(?=: |$)"
)
"""The start of a request's error: a status, a fault that we found, or a code or a class."""


class Headlines:
    """It must see the events in order, since a run's error quotes its request's."""

    def __init__(self) -> None:
        self._quotes: deque[str] = deque(maxlen=_REMEMBERED)
        """How the words of the latest failed requests began."""

    def shorten(self, event: Event) -> Event:
        if type(event) is Requested and event.error:
            return attrs.evolve(event, error=self._of_request(event.error))
        if type(event) is FellBack:
            return attrs.evolve(event, error=self._headline(first_line(event.error)))
        if (type(event) is Ended or type(event) is Closed) and event.error:
            lines = (event.error_lines or first_line(event.error)).split("\n")
            return attrs.evolve(
                event, error="; ".join(map(self._headline, lines)), error_lines=None
            )
        return event

    def _of_request(self, error: str) -> str:
        ours = _OUR_WORDS.match(error)
        quote = error[ours.end() if ours else 0 :].lstrip(": ")[:_ENOUGH_TO_RECOGNISE]
        if len(quote) == _ENOUGH_TO_RECOGNISE and quote not in self._quotes:
            self._quotes.append(quote)
        return self._headline(ours[0]) if ours else "no usable reply"

    def _headline(self, line: str) -> str:
        line = Keys().hide(line)  # before a cut can halve a secret
        if len(line) > MAX_HEADLINE:
            line = line[: MAX_HEADLINE - 1] + "…"
        if status := _BEFORE_QUOTE.search(line):
            line = line[: status.end()]
        for quote in self._quotes:
            if quote in line:
                line = line.partition(quote)[0] + "…"
        return line
