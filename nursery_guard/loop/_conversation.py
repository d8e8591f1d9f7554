"""The messages of one session id. Whenever a run ends, they are fit to send again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from nursery_guard._util.text import encodable
from nursery_guard.loop._stream import ToolCall

MOST_KEPT = 500
"""Beyond this many conversations, the one that has been idle for longest is forgotten."""

_NO_RESULT = "You were stopped before this call gave a result. It may not have been carried out."


class Conversation:
    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        """A message is replaced, never changed, since an earlier request may still hold it."""
        self._call_ids: set[str] = set()

    def tell(self, text: str) -> None:
        """Some servers refuse two user messages in a row."""
        if self.messages and self.messages[-1]["role"] == "user":
            text = f"{self.messages.pop()['content']}\n\n{text}"
        self.messages.append({"role": "user", "content": encodable(text)})

    def add_reply(self, text: str, calls: list[ToolCall]) -> list[int]:
        """Each call gets a stand-in for its result at once. Returns their places."""
        if not calls:
            if text.strip():  # servers refuse an empty message
                self.messages.append({"role": "assistant", "content": text})
            return []
        calls = [attrs.evolve(call, id=self._unique(call.id)) for call in calls]
        sent = [{"id": c.id, "type": "function", "function": _function(c)} for c in calls]
        self.messages.append({"role": "assistant", "content": text or None, "tool_calls": sent})
        first = len(self.messages)
        self.messages += [
            {"role": "tool", "tool_call_id": call.id, "content": _NO_RESULT} for call in calls
        ]
        return list(range(first, len(self.messages)))

    def set_result(self, place: int, text: str) -> None:
        self.messages[place] = self.messages[place] | {"content": text}

    def _unique(self, id: str) -> str:
        number = len(self._call_ids)
        while not id or id in self._call_ids:
            id, number = f"call{number:05}", number + 1
        self._call_ids.add(id)
        return id


def _function(call: ToolCall) -> dict[str, str]:
    """A server that parses earlier calls would refuse every request after a malformed one."""
    try:
        valid = isinstance(json.loads(call.arguments), dict)
    except (ValueError, RecursionError):
        valid = False
    return {"name": call.name or "unnamed", "arguments": call.arguments if valid else "{}"}


class Conversations:
    def __init__(self) -> None:
        self._idle: dict[str, Conversation] = {}
        self._in_use: set[str] = set()

    @contextmanager
    def continued(self, session_id: str) -> Iterator[Conversation]:
        if session_id in self._in_use:
            raise RuntimeError(
                f"this loop is already running for session {session_id}: "
                "give the second prompt a subagent of its own"
            )
        conversation = self._idle.pop(session_id, None) or Conversation()
        self._in_use.add(session_id)
        try:
            yield conversation
        finally:
            self._in_use.remove(session_id)
            self._idle[session_id] = conversation
            if len(self._idle) > MOST_KEPT:
                del self._idle[next(iter(self._idle))]
