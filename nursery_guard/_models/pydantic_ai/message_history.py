"""The messages of one session. However a round ends, they are fit to send again."""

import dataclasses
from collections.abc import Iterator

import attrs
from pydantic_ai import ModelMessage, ModelResponse, UserPromptPart

from nursery_guard import Session
from nursery_guard._util.interrupts import protected_contextmanager


@attrs.define
class KeptMessages:
    """Home and the asyncio loop take turns with it, and never use it at the same time."""

    messages: list[ModelMessage] = attrs.Factory(list)
    untold: list[str] = attrs.Factory(list)
    """Prompts and news that may not be among the messages yet. They open the next round."""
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

    def keep(self, messages: list[ModelMessage], run_id: str) -> None:
        """Take the messages with which a round has ended. It may have been stopped at any point."""
        told = "\n".join(
            str(part.content)
            for message in messages
            for part in message.parts
            if message.run_id == run_id and isinstance(part, UserPromptPart)
        )
        self.untold = [text for text in self.untold if text not in told]
        if not messages:
            return
        self.messages = list(messages)
        last = self.messages[-1]
        if isinstance(last, ModelResponse) and (last.tool_calls or last.state == "suspended"):
            # With this state, pydantic-ai answers the open calls itself before the next prompt.
            self.messages[-1] = dataclasses.replace(last, state="interrupted")
