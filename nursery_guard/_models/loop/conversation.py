"""The messages of one session. However a run ends, they are fit to send again.

- Every call is followed by its result.
- A user message never follows a tool message or another user message, which some servers refuse.
- What a server put on a turn goes back to that server alone.
"""

import json
from typing import Any, Literal

import attrs

from nursery_guard._util.text import encodable

_NO_RESULT = "You were stopped before this call gave a result. It may not have been carried out."
_INTERRUPTED = "(I was stopped here.)"


@attrs.frozen(kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    own_fields: dict[str, Any] = attrs.Factory(dict)
    """Those that the server added, such as a signature."""
    plain_id: str = ""
    """The id for other servers. It is nine letters and digits, as the strictest demands."""


@attrs.frozen
class ModelTurn:
    text: str
    calls: tuple[ToolCall, ...] = ()
    origin: object = None
    """Equal for all models that may see one another's own fields."""
    own_fields: dict[str, Any] = attrs.Factory(dict)
    """Those that the server added, such as reasoning, and its `content` if that held reasoning."""
    are_calls_cut: bool = False
    """The length limit ended this turn, so its calls may be incomplete."""

    def message(self, origin: object) -> dict[str, Any]:
        is_own = origin == self.origin
        message: dict[str, Any] = {"role": "assistant", "content": self.text or None}
        if self.calls:
            message["tool_calls"] = [_call_message(call, is_own) for call in self.calls]
        return message | self.own_fields if is_own else message


def _call_message(call: ToolCall, is_own: bool) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    if is_own:
        return {"id": call.id, "type": "function", "function": function, **call.own_fields}
    return {"id": call.plain_id, "type": "function", "function": function}


@attrs.frozen(eq=False)
class Passage:
    """A part of what the model is told."""

    text: str
    kind: Literal["prompt", "result", "note", "summary"]
    """Only a result may be shortened."""
    shown: int | None = None
    """For a result that has been shortened: how many of its characters are left."""
    kept_as: str | None = None
    """The id by which all of that result can be read, if any tool can read it."""


@attrs.frozen
class Input:
    """A user message, or the result of `call` with any notes that came after it."""

    passages: tuple[Passage, ...]
    call: ToolCall | None = None
    origin: object = None
    """That of the turn which made the call."""

    @property
    def text(self) -> str:
        return "\n\n".join(passage.text for passage in self.passages)

    def message(self, origin: object) -> dict[str, Any]:
        if self.call is None:
            return {"role": "user", "content": self.text}
        id = self.call.id if origin == self.origin else self.call.plain_id
        return {"role": "tool", "tool_call_id": id, "content": self.text}


class Conversation:
    def __init__(self) -> None:
        self.entries: list[ModelTurn | Input] = []
        self.prompt = Passage("", "prompt")
        """That of the latest run, which no compaction touches."""
        self._call_ids: set[str] = set()

    def messages(self, origin: object) -> list[dict[str, Any]]:
        return [entry.message(origin) for entry in self.entries]

    def size(self, origin: object, start: int = 0, end: int | None = None) -> int:
        """The characters of those entries as they are sent there, without the run's own prompt."""
        size = 0
        for entry in self.entries[start:end]:
            size += len(json.dumps(entry.message(origin), ensure_ascii=False))
            if isinstance(entry, Input) and self.prompt in entry.passages:
                size -= len(json.dumps(self.prompt.text, ensure_ascii=False))
        return size

    def begin(self, prompt: str) -> None:
        """Add a run's prompt, unless it is a retry of one that got no reply."""
        last = self.entries[-1] if self.entries else None
        prompt = encodable(prompt)
        if isinstance(last, Input):
            if last.call is not None:
                self.entries.append(self._filler())
            elif self.prompt in last.passages and self.prompt.text == prompt:
                return
        self.prompt = Passage(prompt, "prompt")
        self._append(self.prompt)

    def _filler(self) -> ModelTurn:
        """A turn to put between results and a prompt. Some servers want their fields on each."""
        turn = next(each for each in reversed(self.entries) if isinstance(each, ModelTurn))
        texts = [key for key, value in turn.own_fields.items() if isinstance(value, str)]
        blank_fields = {key: "" for key in texts if key != "content"}
        return ModelTurn(_INTERRUPTED, (), turn.origin, blank_fields)

    def withdraw_prompts(self) -> None:
        """Take out those that got no reply, so that they cannot fail the next run too."""
        last = self.entries[-1]
        if isinstance(last, Input) and last.call is None:
            self.entries.pop()
            for passage in last.passages:
                if passage.kind != "prompt":
                    self._append(passage)

    def tell(self, text: str, kind: Literal["result", "note"] = "note") -> None:
        self._append(Passage(encodable(text), kind))

    def _append(self, passage: Passage) -> None:
        last = self.entries[-1] if self.entries else None
        if isinstance(last, Input):
            self.entries[-1] = attrs.evolve(last, passages=(*last.passages, passage))
        else:
            self.entries.append(Input((passage,)))

    def add_turn(self, turn: ModelTurn) -> range:
        """Add a reply, with a stand-in for the result of each call. Returns their indexes."""
        if not (turn.calls or turn.text.strip()):  # servers refuse an empty message
            return range(0)
        calls = tuple(self._fit_to_send(call) for call in turn.calls)
        self.entries.append(attrs.evolve(turn, calls=calls))
        first = len(self.entries)
        self.entries += [
            Input((Passage(_NO_RESULT, "result"),), call, turn.origin) for call in calls
        ]
        return range(first, len(self.entries))

    def set_result(self, index: int, text: str) -> None:
        stand_in = self.entries[index]
        assert isinstance(stand_in, Input)
        self.entries[index] = attrs.evolve(stand_in, passages=(Passage(text, "result"),))

    def _fit_to_send(self, call: ToolCall) -> ToolCall:
        """A server that parses earlier calls would refuse every request after a malformed one."""
        number = len(self._call_ids)
        while f"call{number:05}" in self._call_ids:
            number += 1
        plain_id = f"call{number:05}"
        id = call.id if call.id and call.id not in self._call_ids else plain_id
        self._call_ids |= {id, plain_id}
        return ToolCall(
            id=id,
            plain_id=plain_id,
            name=call.name or "unnamed",
            arguments=call.arguments if _is_object(call.arguments) else "{}",
            own_fields=call.own_fields,
        )


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False
