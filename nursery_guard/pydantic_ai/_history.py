"""The messages of one session. However a round ends, they are fit to send again."""

import dataclasses
from collections.abc import Iterator

import attrs
from pydantic_ai import ModelMessage, ModelResponse

from nursery_guard import Session
from nursery_guard._util.interrupts import protected_contextmanager


@attrs.define
class History:
    """Home and the asyncio loop take turns with it, and never use it at the same time."""

    messages: list[ModelMessage] = attrs.Factory(list)
    untold: list[str] = attrs.Factory(list)
    """Prompts and news that are not among the messages yet. They open the next round."""
    _busy: bool = False

    @protected_contextmanager
    def in_use(self, session: Session) -> Iterator[None]:
        if self._busy:
            raise RuntimeError(
                f"this agent is already running for session {session.id}: "
                "give the second prompt a subagent of its own"
            )
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def keep(self, messages: list[ModelMessage]) -> None:
        """Take all the messages of a round, if it got as far as adding its prompt to them."""
        if len(messages) <= len(self.messages) and messages[-1:] in ([], self.messages[-1:]):
            return
        self.messages = list(messages)
        self.untold = []
        last = self.messages[-1]
        if isinstance(last, ModelResponse) and (last.tool_calls or last.state == "suspended"):
            # With this state, pydantic-ai answers the open calls itself before the next prompt.
            self.messages[-1] = dataclasses.replace(last, state="interrupted")
