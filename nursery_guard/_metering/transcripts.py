"""What a model said in a reply, whichever API it came in. No I/O."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from nursery_guard._metering.frames import FrameSplitter, data_of

_Piece = tuple[object, str, str]
"""Which call it belongs to, or None for text. Then a part of the call's name, and of the rest."""


def events_of(content: bytes, is_stream: bool) -> list[Any]:
    """The parsed events in a response's body. What is not JSON, such as `[DONE]`, is left out."""
    splitter, events = FrameSplitter(), []
    texts = map(data_of, [*splitter.feed(content), splitter.rest()]) if is_stream else [content]
    for text in texts:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            events += value if isinstance(value, list) else [value]
    return events


def what_was_said(events: Iterable[Any]) -> tuple[str, list[tuple[str, str]]]:
    """A reply's text without its reasoning, and its calls, each as a name and arguments."""
    pieces: dict[object, tuple[list[str], list[str]]] = {None: ([], [])}
    for event in events:
        with suppress(AttributeError, LookupError, TypeError):
            for call, name, text in _pieces(event):
                names, texts = pieces.setdefault(call, ([], []))
                names.append(str(name or ""))
                texts.append(text if isinstance(text, str) else json.dumps(text))
    _, said = pieces.pop(None)
    calls = [(max(names, key=len), "".join(texts)) for names, texts in pieces.values()]
    return "".join(said), calls


def _pieces(event: Any) -> Iterator[_Piece]:
    # Chat completions
    for choice in (each for each in event.get("choices") or () if not each.get("index")):
        delta = choice.get("delta") or choice.get("message") or {}
        yield None, "", delta.get("content") or choice.get("text") or ""
        for number, call in enumerate(delta.get("tool_calls") or ()):
            function = call["function"]
            yield call.get("index", number), function.get("name"), function.get("arguments") or ""

    # Responses. A stream repeats the whole reply in its last event.
    for item in (event.get("response") or event).get("output") or ():
        if item["type"] == "message":
            yield from ((None, "", part.get("text", "")) for part in item["content"])
        elif item["type"] in ("function_call", "custom_tool_call"):
            yield item["call_id"], item["name"], item.get("arguments") or item.get("input", "")

    # Messages
    for block in event["content"] if event.get("type") == "message" else ():
        if block["type"] == "tool_use":
            yield block["id"], block["name"], block["input"]
        yield None, "", block.get("text", "")
    if event.get("type") == "content_block_start" and "name" in event["content_block"]:
        yield event["index"], event["content_block"]["name"], ""
    if event.get("type") == "content_block_delta":
        if "partial_json" in event["delta"]:
            yield event["index"], "", event["delta"]["partial_json"]
        yield None, "", event["delta"].get("text", "")

    # Gemini
    for candidate in (event.get("candidates") or ())[:1]:
        for part in candidate["content"]["parts"]:
            if "functionCall" in part:
                yield object(), part["functionCall"]["name"], part["functionCall"].get("args", {})
            elif not part.get("thought"):
                yield None, "", part.get("text", "")
