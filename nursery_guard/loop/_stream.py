"""One reply, put together from the chunks of its stream."""

import json
from typing import Any

import attrs

from nursery_guard._util.text import encodable
from nursery_guard.loop._failures import Failure

LONGEST = 2_000_000
"""Characters in one reply. It ends a stream that never would."""

_UNFINISHED = {
    "length": Failure("its answer was cut off at the server's limit on length", attempts=1),
    "content_filter": Failure("its answer was stopped by a content filter", attempts=1),
    "error": Failure("the server failed in the middle of the answer"),
    None: Failure("the stream ended before the answer did"),
}


@attrs.frozen
class ToolCall:
    id: str
    name: str
    arguments: str


@attrs.define
class _Pieces:
    id: str
    name: str = ""
    arguments: list[str] = attrs.Factory(list)


class Stream:
    def __init__(self) -> None:
        self.size = 0
        """The characters that the model has produced, its reasoning included."""
        self.usage: tuple[int, int] | None = None
        self.fault: Failure | None = None
        self._words: list[str] = []
        self._calls: list[_Pieces] = []
        self._by_index: dict[object, _Pieces] = {}
        self._finish_reason: str | None = None

    def add(self, chunk: Any) -> None:
        if self.fault is not None:  # what follows a gap must not make the reply look whole
            return
        try:
            self._add(chunk)
        except (AttributeError, TypeError):
            self.fault = Failure("the server sent something that is not a chat completion")
        if self.size > LONGEST:
            self.fault = Failure(f"its answer ran past {LONGEST:,} characters", attempts=1)

    def _add(self, chunk: Any) -> None:
        if error := chunk.get("error"):
            self.fault = Failure.reported(error)
            return
        usage = chunk.get("usage") or {}
        match usage.get("prompt_tokens"), usage.get("completion_tokens"):
            case int(read), int(written) if read > 0 <= written:
                self.usage = read, written
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self._count(delta.get("reasoning_content") or delta.get("reasoning"))
            self._words.append(self._count(delta.get("content") or delta.get("refusal")))
            for piece in delta.get("tool_calls") or ():
                self._add_to_call(piece)
            if reason := choice.get("finish_reason"):
                self._finish_reason = str(reason)

    def _add_to_call(self, piece: Any) -> None:
        index, id = piece.get("index"), str(piece.get("id") or "")
        function = piece.get("function") or {}
        call, name = self._by_index.get(index), self._count(function.get("name"))
        # Some servers give every call the same index, or none.
        if call is None or (name and call.name and id and id != call.id):
            call = self._by_index[index] = _Pieces(id)
            self._calls.append(call)
        call.name = call.name or name
        arguments = function.get("arguments")
        call.arguments.append(
            self._count(json.dumps(arguments) if isinstance(arguments, dict) else arguments)
        )

    def _count(self, text: object) -> str:
        if not isinstance(text, str | None):
            raise TypeError
        self.size += len(text or "")
        return text or ""

    @property
    def failure(self) -> Failure | None:
        """Once the model has finished, a lost connection costs only the report of its usage."""
        if self._finish_reason not in _UNFINISHED:
            return None
        return self.fault or _UNFINISHED[self._finish_reason]

    def text(self) -> str:
        return encodable("".join(self._words))

    def calls(self) -> list[ToolCall]:
        return [
            ToolCall(*map(encodable, (call.id, call.name, "".join(call.arguments))))
            for call in self._calls
        ]
