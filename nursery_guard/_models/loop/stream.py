"""One reply, put together from the chunks of its stream."""

import json
from collections.abc import Callable
from typing import Any

import attrs

from nursery_guard._metering import Failure, FailureKind
from nursery_guard._models.loop.conversation import ModelTurn, ToolCall
from nursery_guard._models.loop.pieces import join_fields, join_items, kept_size
from nursery_guard._models.loop.thinking import without_thinking

LONGEST = 2_000_000
"""Characters in one reply, in whatever field. It ends a stream that never would."""
MOST_CALLS = 500

_WANTS_CALLS = {"tool_calls", "tool_use", "function_call"}
_FINISHED = {"stop", "end_turn", "stop_sequence", "eos", "eos_token", *_WANTS_CALLS}
TOO_LONG = Failure(FailureKind.REFUSED, "its answer was cut off at the server's limit on length")
OUT_OF_ROOM = Failure(
    FailureKind.OVERFLOW, "its answer was cut off at the end of the context window"
)
_FILTERED = Failure(FailureKind.REFUSED, "its answer was stopped by a content filter")
_UNFINISHED = {
    "": Failure(FailureKind.BROKEN, "the stream ended before the answer did"),
    **dict.fromkeys(("length", "max_tokens"), TOO_LONG),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), OUT_OF_ROOM),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation"), _FILTERED),
}

# What is not kept as the server's own: the API's fields, and labels that belong to the stream.
_OF_A_DELTA = {"role", "content", "refusal", "tool_calls", "function_call", "index", "channel"}
_OF_A_CALL = {"index", "id", "type", "function"}

_APART_FROM_THE_INPUT = ("cache_read_input_tokens", "cache_creation_input_tokens")


@attrs.define
class _CallPieces:
    id: str
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    own_fields: list[dict[str, Any]] = attrs.Factory(list)

    def is_ended_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether a piece with this call's index begins another call.

        Some servers give every call the same index, or none, and some give no ids either. Others
        send the name again with each piece of one call.
        """
        if not (name and self.name):
            return False
        if id:
            return id != self.id
        looks_whole = bool(self.arguments) and self.arguments[-1].rstrip().endswith("}")
        return name != self.name or (looks_whole and arguments.lstrip().startswith("{"))


class Stream:
    def __init__(self, *, may_quote_tag: bool) -> None:
        self._may_quote_tag = may_quote_tag
        self.size = 0
        """The characters that the model has produced, its reasoning included."""
        self.counts_whole_input = True
        """False if the server may have left the cached part out of its count of the input."""
        self.fault: Failure | None = None
        """Once this is set, no more is read."""
        self._kept = 0
        self._words: list[str] = []
        self._parts: list[Any] = []
        """The content, if any of it came as a list of parts."""
        self._own_fields: list[dict[str, Any]] = []
        self._calls: list[_CallPieces] = []
        self._by_index: dict[object, _CallPieces] = {}
        self._finish_reason = ""

    # Reading chunks

    def add(self, chunk: Any) -> None:
        if self.fault is not None:  # what follows a gap must not make the reply look whole
            return
        try:
            self._add(chunk)
        except (AttributeError, TypeError, ValueError, RecursionError):
            self.fault = Failure(
                FailureKind.BROKEN, "the server sent something that is not a chat completion"
            )
        if self.size + self._kept > LONGEST:
            self._overrun(f"its answer ran past {LONGEST:,} characters")
        elif len(self._calls) > MOST_CALLS:
            self._overrun(f"its answer had more than {MOST_CALLS} calls")

    def _overrun(self, why: str) -> None:
        self.fault = Failure(FailureKind.REFUSED, why)
        self._finish_reason = ""

    def _add(self, chunk: Any) -> None:
        usage = chunk.get("usage")
        if isinstance(usage, dict) and any(map(usage.get, _APART_FROM_THE_INPUT)):
            self.counts_whole_input = False
        error = chunk if chunk.get("object") == "error" else chunk.get("error")
        if error:
            self.fault = Failure.reported(error)
            return
        for choice in chunk.get("choices") or ():
            if not choice.get("index"):  # with `n` in the params, only the first choice is used
                self._add_choice(choice, is_whole=chunk.get("object") == "chat.completion")

    def _add_choice(self, choice: Any, is_whole: bool) -> None:
        if choice.get("error"):
            self.fault = Failure.reported(choice["error"])
            return
        # A server that does not stream sends the whole message in place of a delta.
        delta = choice.get("delta", choice.get("message")) or {}
        self._add_content(delta.get("content") or delta.get("refusal"))
        self._keep_own(delta, _OF_A_DELTA, self._own_fields)
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
            if len(self._calls) > MOST_CALLS:
                return
        has_ended_badly = self._finish_reason and self._finish_reason not in _FINISHED
        if choice.get("finish_reason") and not has_ended_badly:
            self._finish_reason = str(choice["finish_reason"]).lower()
        elif is_whole and "message" in choice and "delta" not in choice:
            # Some servers give no reason, and what is not streamed cannot be cut unnoticed.
            self._finish_reason = self._finish_reason or "stop"

    def _add_content(self, content: object) -> None:
        if not isinstance(content, list):
            text = self._count(content)
            if text:
                self._words.append(text)
            if text and self._parts:
                self._parts.append({"type": "text", "text": text})
            return
        self.size += kept_size(content)
        if self._words and not self._parts:
            self._parts.append({"type": "text", "text": "".join(self._words)})
        self._parts += content
        for part in content:
            if part.get("type") == "text":
                self._words.append(_text(part.get("text")))

    def _add_to_call(self, piece: Any) -> None:
        index, id = piece.get("index"), str(piece.get("id") or "")
        function = piece.get("function") or {}
        name = self._count(function.get("name"))
        given = function.get("arguments")
        arguments = self._count(json.dumps(given) if isinstance(given, dict) else given)

        call = self._by_index.get(index)
        if call is None or call.is_ended_by(id, name, arguments):
            call = self._by_index[index] = _CallPieces(id)
            self._calls.append(call)
            self._kept += len(id) + kept_size(index)
        call.name = call.name or name
        if arguments:
            call.arguments.append(arguments)
        self._keep_own(piece, _OF_A_CALL, call.own_fields)

    def _keep_own(self, piece: Any, known: set[str], kept: list[dict[str, Any]]) -> None:
        own = {key: value for key, value in piece.items() if key not in known and value is not None}
        if not own:
            return
        content = sum(map(kept_size, own.values()))
        if content or not kept or own != kept[-1]:  # an empty field may come with every chunk
            kept.append(own)
            self.size += content
            self._kept += kept_size(dict.fromkeys(own))

    def _count(self, value: object) -> str:
        text = _text(value)
        self.size += len(text)
        return text

    # The result

    @property
    def failure(self) -> Failure | None:
        """Once the model has finished, a lost connection costs only the report of its usage."""
        reason = self._finish_reason
        if reason in _WANTS_CALLS and not self._calls:
            return Failure(FailureKind.SERVER, "it stopped to call a tool, but no call arrived")
        failure = failure_of_finish(reason)
        return None if failure is None else self.fault or failure

    def text(self) -> str:
        """What the model has said so far, without its reasoning."""
        # A server that sends reasoning apart has taken it out of the content.
        is_apart = any(
            value and key.startswith("reasoning")
            for fields in self._own_fields
            for key, value in fields.items()
        )
        return without_thinking("".join(self._words), may_quote_tag=self._may_quote_tag or is_apart)

    @property
    def are_calls_cut(self) -> bool:
        return bool(self._calls) and self.failure is TOO_LONG

    def turn(self, origin: object, clean: Callable[[str], str]) -> ModelTurn:
        """The whole reply, with each text in it passed through `clean`."""
        content = "".join(self._words)
        text = self.text()
        own_fields = join_fields(self._own_fields, clean)
        if self._parts:
            own_fields["content"] = join_items(self._parts, clean)
        elif text != content:
            own_fields["content"] = clean(content)
        calls = tuple(
            ToolCall(
                id=clean(call.id),
                name=clean(call.name),
                arguments=clean("".join(call.arguments)),
                own_fields=join_fields(call.own_fields, clean),
            )
            for call in self._calls
        )
        return ModelTurn(clean(text), calls, origin, own_fields, self.are_calls_cut)


def failure_of_finish(reason: str) -> Failure | None:
    """What a `finish_reason`, in lower case, says is wrong with its reply."""
    if reason in _FINISHED:
        return None
    unknown = Failure(FailureKind.SERVER, f"it stopped in the middle of the answer: {reason}")
    return _UNFINISHED.get(reason, unknown)


def _text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""
