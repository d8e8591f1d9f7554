"""A session's requests and replies as `Said` events, with nothing told twice. No I/O."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

import attrs

from nursery_guard import Session, SessionLocal
from nursery_guard._metering.apis import CONVERSATION_FIELDS, Json
from nursery_guard._metering.transcripts import what_was_said
from nursery_guard.events import Requested, Said

Role = Literal["system", "user", "assistant", "tool_call", "tool_result"]
Part = tuple[Role, str]

_INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction")
_ROLES: dict[object, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool_result",
    "call": "tool_call",
}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


@attrs.define
class Transcriber:
    """What one session has sent and been told.

    Parts are counted and not compared by place, so history that is cut or shortened is not new.
    """

    _seen: Counter[int] = attrs.Factory(Counter)
    """By hash: the most times that a part has been in one request and its reply."""
    _run: int = 0

    def take(
        self, run: int, body: Json, reply: str, calls: Iterable[tuple[str, str]]
    ) -> tuple[list[Part], list[Part]]:
        """The parts that are new in a request, and those of its reply."""
        counts: Counter[int] = Counter()
        parts, new = list(_parts_of_request(body)), []
        for part in parts:
            counts[hash(part)] += 1
            if counts[hash(part)] > self._seen[hash(part)]:
                new.append(part)
        if run != self._run and not new:  # a retry shows its prompt again
            new = [part for part in parts if part[0] == "user"][-1:]
        self._run = run
        answer = [*_parts(reply, "assistant"), *(_call(*call) for call in calls)]
        counts.update(map(hash, answer))
        self._seen |= counts
        return new, answer


_transcriber = SessionLocal[Transcriber]("transcriber", factory=lambda _: Transcriber())


def emit_request(session: Session, request: Requested, body: Json, events: Iterable[Any]) -> None:
    """Tell the observers of an attempt, and those that want it, of what was said in it."""
    new: list[Part] = []
    answer: list[Part] = []
    if session.wants_content:
        new, answer = _transcriber.get(session).take(request.run, body, *what_was_said(events))
    for event in with_content(request, new, answer):
        session.emit(event)


def with_content(request: Requested, new: list[Part], answer: list[Part]) -> list[Said | Requested]:
    def said(parts: list[Part]) -> Iterator[Said]:
        id, run, time = request.session_id, request.run, request.time
        for role, text in parts:
            yield Said(session_id=id, run=run, time=time, role=role, text=text)

    return [*said(new), request, *said(answer)]


def _parts_of_request(body: Json) -> Iterator[Part]:
    """A body is whatever a caller sent. It is read as far as it makes sense."""
    with suppress(AttributeError, LookupError, TypeError, RecursionError):
        for field in _INSTRUCTIONS:
            yield from _parts(body.get(field), "system")
        for field in CONVERSATION_FIELDS:
            yield from _parts(body.get(field), "user")


def _parts(value: object, role: Role) -> Iterator[Part]:
    """Each API nests texts, calls and results in lists, messages and blocks of its own."""
    if isinstance(value, str) and value.strip():
        yield role, value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item, role)
    elif isinstance(value, dict):
        yield from _parts_of_block(value, _ROLES.get(value.get("role"), role))


def _parts_of_block(block: Json, role: Role) -> Iterator[Part]:
    kind = block.get("type")
    call = block.get("function") or block.get("functionCall")
    if call or kind in ("tool_use", "function_call", "custom_tool_call"):
        call = call or block
        yield _call(call["name"], call.get("arguments") or call.get("input") or call.get("args"))
    elif kind in ("tool_result", "function_call_output", "custom_tool_call_output"):
        yield from _parts(block.get("content") or block.get("output"), "tool_result")
    elif "functionResponse" in block:
        yield "tool_result", _as_json(block["functionResponse"].get("response"))
    elif kind not in _THOUGHTS and block.get("role") not in _THOUGHTS and not block.get("thought"):
        inside = [block[key] for key in ("text", "content", "parts", "tool_calls") if key in block]
        yield from _parts(inside or f"[{kind or 'attachment'}]", role)


def _call(name: str, arguments: object) -> Part:
    """In one spelling, since a caller may parse a call before it sends it back."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    text = arguments if isinstance(arguments, str) and arguments else _as_json(arguments or {})
    return "tool_call", f"{name} {text}"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
