"""What a model has said in one run. The text is kept as the session's partial work."""

import math

import attrs
import trio

from nursery_guard import Session
from nursery_guard._models.loop.stream import Stream
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable, one_line

REPORT_EVERY = 1
"""Seconds. Joining the text for every chunk would take quadratic time."""


@attrs.define
class PartialOutput:
    session: Session
    keys: Keys
    text: str = ""
    has_begun: bool = False
    """Whether any content has come, and so whether the session has had a heartbeat."""
    _settled: str = ""
    """The text of the whole replies."""
    _reported_at: float = -math.inf

    def progress(self, stream: Stream | None) -> None:
        """Show a sign of life, and now and then the text of the stream, if one is given."""
        self.has_begun = True
        if stream is not None and trio.current_time() >= self._reported_at + REPORT_EVERY:
            self.report(stream)
        else:
            self.session.heartbeat()

    def report(self, stream: Stream) -> None:
        """Until it is whole, a reply's text gives way to that of the next attempt."""
        self.has_begun = True
        self._reported_at = trio.current_time()
        whole = stream.failure is None
        hide = self.keys.hide if whole else self.keys.hide_in_unfinished
        text = encodable(hide(stream.text()))
        if text.strip() or whole:
            self.text = "\n\n".join(filter(str.strip, (self._settled, text)))
        self.session.heartbeat(self.text or ...)

    def settle(self) -> None:
        self._settled = self.text

    def fit_to_show(self, servers_words: str) -> str:
        return one_line(self.keys.hide_in_error(servers_words), 300)
