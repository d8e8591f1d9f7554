"""What is asked of a model, and how that looks as a request's JSON."""

import json
import re
from typing import Any

import attrs

from nursery_guard._metering import CHAT, ModelCall, size_of
from nursery_guard._models.loop.routes import Route

CHARACTERS_PER_TOKEN = 4

_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_THINKING_END = re.compile("</(?:think|thinking|thought)>")
_ABOUT_TOOLS = ("tool_choice", "parallel_tool_calls")


@attrs.frozen
class ChatRequest:
    """One with no messages is a frame, to put `around` a conversation that may yet shrink."""

    system_prompt: str
    tools: list[dict[str, Any]] = attrs.Factory(list)
    messages: list[dict[str, Any]] = attrs.Factory(list)
    is_last: bool = False
    """The model may call no tool. It is still shown them, as its earlier calls name them."""
    is_summary: bool = False
    overdraw: bool = False
    """It is for a budget's last turn, and may spend what was kept back for that."""
    may_be_cut: bool = True
    """False for the APIs that refuse a long prompt, or shorten it only if they are asked to."""

    def around(self, messages: list[dict[str, Any]]) -> "ChatRequest":
        return attrs.evolve(self, messages=messages)

    def all_messages(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system_prompt}, *self.messages]

    def texts(self) -> list[str]:
        """What any server must read: the messages, without the reasoning in them."""
        texts = [self.system_prompt]
        for message in self.messages:
            if message["role"] not in ("assistant", "thinking"):
                texts.append(message["content"])
            elif message["role"] == "assistant" and isinstance(message["content"], str):
                texts.append(_THINKING_END.split(message["content"])[-1])
            texts += [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        return texts

    def size(self) -> int:
        return len(_to_json([self.all_messages(), self.tools or None]))

    def call(self, route: Route) -> ModelCall:
        body = self._body(route)
        return ModelCall(
            api=CHAT,
            body=body,
            size=size_of(_to_json(body).encode(errors="replace")),
            streams=bool(body["stream"]),
            model=route.model,
            url=route.url,
            label=route.model,
            provider=route.provider,
        )

    def _body(self, route: Route) -> dict[str, Any]:
        body = {"model": route.name, "stream": True, "stream_options": {"include_usage": True}}
        body |= {**route.params, "messages": self.all_messages()}
        unwanted = [] if body["stream"] and body["stream_options"] else ["stream_options"]
        if not self.tools:  # servers refuse an empty list, and settings for tools without any
            unwanted += _ABOUT_TOOLS
        elif self.is_last:
            body |= {"tools": self.tools, "tool_choice": "none"}
        else:
            body |= {"tools": self.tools}
        if self.is_summary:
            unwanted.append("response_format")
        return {key: value for key, value in body.items() if key not in unwanted}
