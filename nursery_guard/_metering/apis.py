"""The model APIs that the meter understands: where each keeps its cap, its output and its usage.

To add an API, write a subclass of `Api`, and give its path a line in `_PATHS`.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

USEFUL_OUTPUT = 256
"""Tokens. A reply that is capped lower than this is not worth its input."""
LEAST_THINKING = 1024
"""Tokens. Anthropic takes no smaller `thinking.budget_tokens`, also through a gateway."""
CONVERSATION_FIELDS = ("messages", "input", "contents", "prompt")
"""Where a request may keep its messages. The journal's stored form depends on their order."""


class Api:
    """One wire format. Its methods take the parsed JSON of a request, or of an event of a reply.

    A reply that is not streamed counts as one event. An event is whatever a server sent, so
    reading one may raise `AttributeError`, `LookupError` or `TypeError`.
    """

    maker: str
    """Who defined the format, as genai-prices names that provider."""
    flavor: str
    """The name of the maker's usage format in genai-prices."""
    usage_key = "usage"
    cap_fields: tuple[str, ...] = ()
    """Where a request may cap its output. With none, no cap can be lowered."""
    has_output = True

    def cap(self, body: Json) -> int | None:
        """The most tokens of output that the request allows for each reply."""
        for field in self.cap_fields:
            if field in body and (cap := _count(body[field])):
                return cap
        return None

    def least_cap(self, body: Json) -> int:
        """The lowest cap with which the request is still worth sending."""
        return USEFUL_OUTPUT + (LEAST_THINKING if _thinking(body) else 0)

    def with_cap(self, body: Json, cap: int, provider: str | None) -> Json:
        given = [field for field in self.cap_fields if body.get(field) is not None]
        lowered = body | dict.fromkeys(given or [self._new_cap_field(provider)], cap)
        if _thinking(body) >= cap:  # the server refuses a request that leaves no room
            thinking = max(LEAST_THINKING, cap // 2)
            lowered["thinking"] = body["thinking"] | {"budget_tokens": thinking}
        return lowered

    def _new_cap_field(self, provider: str | None) -> str:
        return self.cap_fields[0]

    def choices(self, body: Json) -> int:
        """How many replies the request asks for."""
        return 1

    def asking_for_usage(self, body: Json) -> Json:
        """The same object if its reply will report usage anyway, and else a copy that asks."""
        return body

    def summary(self, event: Json) -> Json:
        """The part of an event that has the usage, the model and the service tier."""
        return event

    def output(self, event: Json) -> object:
        """The part of an event that the model produced."""
        return None

    def ending(self, event: Json) -> str | None:
        """If the event ends the model's reply: "length" if a cap cut it, and else "stop"."""
        return None if event.get("error") else "stop"

    def searches(self, event: Json) -> Mapping[str, int]:
        """Billed uses of the server's own tools that the usage leaves out."""
        return {}


class ChatCompletions(Api):
    maker, flavor = "openai", "chat"
    cap_fields: tuple[str, ...] = ("max_completion_tokens", "max_tokens")

    def _new_cap_field(self, provider: str | None) -> str:
        # OpenAI's reasoning models refuse the older name, and many other servers know no other.
        return "max_completion_tokens" if provider in ("openai", "azure") else "max_tokens"

    def choices(self, body: Json) -> int:
        return _count(body.get("n")) or 1

    def asking_for_usage(self, body: Json) -> Json:
        options = body.get("stream_options") or {}
        if not body.get("stream") or not isinstance(options, dict) or options.get("include_usage"):
            return body
        return body | {"stream_options": options | {"include_usage": True}}

    def output(self, event: Json) -> object:
        return [
            choice.get("delta") or choice.get("message") or choice.get("text")
            for choice in event.get("choices") or ()
        ]

    def ending(self, event: Json) -> str | None:
        reasons = {
            # Some servers give no reason in a reply that is not streamed.
            choice.get("finish_reason") or ("delta" not in choice and "message" in choice)
            for choice in event.get("choices") or ()
        }
        if not any(reasons) or "error" in reasons:
            return None
        return "length" if reasons & {"length", "max_tokens"} else "stop"


class Completions(ChatCompletions):
    cap_fields = ("max_tokens",)

    def _new_cap_field(self, provider: str | None) -> str:
        return "max_tokens"

    def choices(self, body: Json) -> int:
        prompt = body.get("prompt")
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        each = max(super().choices(body), _count(body.get("best_of")) or 1)
        return each * (len(body["prompt"]) if is_batch else 1)


class Embeddings(Api):
    maker, flavor = "openai", "embeddings"
    has_output = False


class Responses(Api):
    maker, flavor = "openai", "responses"
    cap_fields: tuple[str, ...] = ("max_output_tokens",)

    def summary(self, event: Json) -> Json:
        return event.get("response") or event

    def output(self, event: Json) -> object:
        return event.get("delta") or event.get("output")

    def ending(self, event: Json) -> str | None:
        status = self.summary(event).get("status")
        return {"completed": "stop", "incomplete": "length"}.get(status or "")

    def searches(self, event: Json) -> Mapping[str, int]:
        kinds = [item.get("type") for item in self.summary(event).get("output") or ()]
        return {
            "web_searches": kinds.count("web_search_call"),
            "storage_searches": kinds.count("file_search_call"),
        }


class Compaction(Responses):
    cap_fields = ()

    def ending(self, event: Json) -> str | None:
        return "stop"


class Messages(Api):
    maker, flavor = "anthropic", "default"
    cap_fields = ("max_tokens",)

    def summary(self, event: Json) -> Json:
        message: Json = event["message"] if event.get("type") == "message_start" else event
        return message

    def output(self, event: Json) -> object:
        return event.get("delta") or event.get("content")

    def ending(self, event: Json) -> str | None:
        reason = event.get("stop_reason") or _table(event, "delta").get("stop_reason")
        return reason and ("length" if reason == "max_tokens" else "stop")


class GenerateContent(Api):
    maker, flavor = "google", "default"
    usage_key = "usageMetadata"
    cap_fields = ("maxOutputTokens", "max_output_tokens")

    def _settings_key(self, body: Json) -> str:
        return "generation_config" if "generation_config" in body else "generationConfig"

    def cap(self, body: Json) -> int | None:
        return super().cap(_table(body, self._settings_key(body)))

    def with_cap(self, body: Json, cap: int, provider: str | None) -> Json:
        key = self._settings_key(body)
        return body | {key: super().with_cap(_table(body, key), cap, provider)}

    def choices(self, body: Json) -> int:
        settings = _table(body, self._settings_key(body))
        return _count(settings.get("candidateCount") or settings.get("candidate_count")) or 1

    def output(self, event: Json) -> object:
        return [candidate.get("content") for candidate in event.get("candidates") or ()]

    def ending(self, event: Json) -> str | None:
        reasons = {candidate.get("finishReason") for candidate in event.get("candidates") or ()}
        if "MAX_TOKENS" in reasons:
            return "length"
        return (
            "stop" if any(reasons) or _table(event, "promptFeedback").get("blockReason") else None
        )

    def searches(self, event: Json) -> Mapping[str, int]:
        grounding = (_table(each, "groundingMetadata") for each in event.get("candidates") or ())
        return {"web_searches": sum(len(each.get("webSearchQueries") or ()) for each in grounding)}


CHAT = ChatCompletions()

_PATHS: dict[str, Api] = {
    "/chat/completions": CHAT,
    "/completions": Completions(),
    "/responses": Responses(),
    "/responses/compact": Compaction(),
    "/embeddings": Embeddings(),
    "/messages": Messages(),
    ":generateContent": GenerateContent(),
    ":streamGenerateContent": GenerateContent(),
}

_FREE = re.compile(
    r"(/count_tokens|:countTokens|/input_tokens|/tokenize|/detokenize|/moderations|/cancel)$"
    r"|/(files|uploads|conversations)(/|$)"
)
_MODEL_IN_PATH = re.compile(r"/(?:models|deployments)/([^/:]+)")


def is_free(method: str, path: str) -> bool:
    """Whether the call is known to cost nothing."""
    return method != "POST" or _FREE.search(path) is not None


@functools.lru_cache(64)
def api_at(path: str) -> Api | None:
    """The API that a POST to this path speaks, if the meter knows it."""
    path = path.rstrip("/")
    return next((api for end, api in _PATHS.items() if path.endswith(end)), None)


def model_of(path: str, body: Json) -> str | None:
    """The model that a request names. Gemini and Azure have it in the path."""
    model = body.get("model")
    if isinstance(model, str) and model.strip():
        return model
    in_path = _MODEL_IN_PATH.search(path)
    return in_path[1] if in_path else None


def _thinking(body: Json) -> int:
    return _count(_table(body, "thinking").get("budget_tokens")) or 0


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 10**12 else None


def _table(parent: Json, key: str) -> Json:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
