"""What a scripted model can do with one request, and how each looks in a chat completion stream."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from nursery_guard._metering import CHAT
from nursery_guard._util.checks import check_int, check_seconds, check_text, check_type


@attrs.frozen
class Call:
    """A tool call by a scripted model."""

    name: str
    """The tool's name, which need not be on offer."""
    arguments: Mapping[str, Any] | str = attrs.Factory(dict)
    """A dict, or text that is sent as it is, valid JSON or not."""

    def __attrs_post_init__(self) -> None:
        check_text("name", self.name)
        if not isinstance(self.arguments, Mapping | str):
            raise TypeError(f"arguments must be a dict or its JSON, not {self.arguments!r}")


def _calls(calls: Iterable[Call]) -> tuple[Call, ...]:
    calls = tuple(calls)
    for call in calls:
        check_type("each of calls", call, Call)
    return calls


@attrs.frozen
class Reply:
    """A whole reply by a scripted model."""

    text: str = ""
    """What it says. This is streamed a word at a time."""
    calls: tuple[Call, ...] = attrs.field(default=(), converter=_calls)
    """The calls that it makes after that."""
    delay: float = attrs.field(default=0, kw_only=True)
    """The seconds before each word and each call."""
    usage: tuple[int, int] | None = attrs.field(default=(10, 5), kw_only=True)
    """The input and output tokens to report, if any. A lower cap in the request cuts the reply."""

    def __attrs_post_init__(self) -> None:
        check_type("text", self.text, str)
        check_seconds("delay", self.delay)


@attrs.frozen
class Cut(Reply):
    """A reply whose connection drops before the model has said that it is finished."""


@attrs.frozen
class Hang(Reply):
    """A reply that goes silent at that point, for as long as the client will wait."""


@attrs.frozen
class HttpError:
    """A request that a scripted model's server refuses."""

    status: int
    """The HTTP status, from 400 to 599."""
    message: str = "a scripted error"
    """The server's words. "The prompt is too long", with a 400, makes a loop compact."""
    retry_after: float | str | None = attrs.field(default=None, kw_only=True)
    """The value of the Retry-After header: seconds, or a date."""

    def __attrs_post_init__(self) -> None:
        check_int("status", self.status, 400, 599)
        check_type("message", self.message, str)


Step = str | Call | list[Call] | Reply | HttpError


def in_full(step: Step) -> Reply | HttpError:
    match step:
        case str():
            return Reply(step)
        case Call():
            return Reply(calls=[step])
        case list():
            return Reply(calls=step)
        case Reply() | HttpError():
            return step
    raise TypeError(
        f"a step must be text, a Call or a list of them, a Reply or an HttpError, not {step!r}"
    )


@attrs.frozen
class _Capped(Reply):
    """A reply that the request's cap on output has cut."""


def within_cap(step: Reply | HttpError, body: dict[str, Any]) -> Reply | HttpError:
    cap = CHAT.cap(body)
    if type(step) is not Reply or cap is None or step.usage is None or step.usage[1] <= cap:
        return step
    return _Capped(step.text, step.calls, delay=step.delay, usage=(step.usage[0], cap))


def chunks(reply: Reply, number: int) -> Iterator[tuple[float | None, dict[str, Any]]]:
    """The stream for the reply of that number in its conversation.

    Each chunk has the seconds to wait for it, or None if it arrives with the chunk before it.
    """
    head = {"id": f"reply-{number}", "object": "chat.completion.chunk", "model": "scripted"}

    def chunk(finish_reason: str | None = None, **delta: object) -> dict[str, Any]:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    for word in re.findall(r"\S+\s*|\s+", reply.text):
        yield reply.delay, chunk(content=word)
    for index, call in enumerate(reply.calls):
        given = call.arguments
        text = given if isinstance(given, str) else json.dumps(dict(given))
        half = len(text) // 2  # real servers split arguments anywhere
        start = {"index": index, "id": f"call-{number}-{index}", "type": "function"}
        function = {"name": call.name, "arguments": text[:half]}
        yield reply.delay, chunk(tool_calls=[{**start, "function": function}])
        yield None, chunk(tool_calls=[{"index": index, "function": {"arguments": text[half:]}}])
    if isinstance(reply, Cut | Hang):
        return
    ending = "tool_calls" if reply.calls else "stop"
    yield None, chunk("length" if isinstance(reply, _Capped) else ending)
    if reply.usage is not None:
        read, written = reply.usage
        usage = {"prompt_tokens": read, "completion_tokens": written}
        yield None, {**head, "choices": [], "usage": usage | {"total_tokens": read + written}}
