"""What spans are called and what they say.

The `gen_ai.*` and `error.type` keys are those of the semantic conventions, whose package is no
part of the API.
"""

import re

from nursery_guard import Session, State, Usage
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import encodable
from nursery_guard.events import Refused, Requested

Attributes = dict[str, str | bool | float]

_PROVIDERS = {
    "aws": "aws.bedrock",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "gemini": "gcp.gemini",
    "google-gla": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "vertex_ai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "watsonx": "ibm.watsonx.ai",
    "x-ai": "x_ai",
    "xai": "x_ai",
}
"""The names in price lists, frameworks and configs that the conventions spell another way."""


def exportable(text: str) -> str:
    return encodable(Keys().hide(text))


def of_root(id: str) -> tuple[str, Attributes]:
    """The span's name, and the attributes that it starts with."""
    return "invoke_workflow", {
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.conversation.id": exportable(id),
        "nursery_guard.id": exportable(id),
        "nursery_guard.run": 1,
        "nursery_guard.depth": 1,
    }


def of_child(session: Session, parent: Session) -> tuple[str, Attributes]:
    """The same for a subagent, or for a monitor, which is no agent.

    The conventions give an agent in the caller's own process neither an id nor a provider.
    """
    texts = {
        "gen_ai.conversation.id": session.root.id,
        "nursery_guard.id": session.id,
        "nursery_guard.parent_id": parent.id,
    }
    operation = "monitor" if session.is_monitor else "invoke_agent"
    if not session.is_monitor:
        texts["gen_ai.operation.name"] = operation
        texts["gen_ai.agent.name"] = session.name
    if session.model is not None:
        texts["gen_ai.request.model"] = session.model
    attributes: Attributes = {key: exportable(text) for key, text in texts.items()}
    attributes |= {"nursery_guard.run": session.run, "nursery_guard.depth": session.depth}
    return exportable(f"{operation} {session.name}"), attributes


def of_request(event: Requested, root_id: str) -> tuple[str, Attributes]:
    """The same for one attempt at a request."""
    model = event.model
    if event.provider is not None:  # else the name's prefix is its maker's, as in Qwen/Qwen3-8B
        model = model.removeprefix(f"{event.provider}/")
    attributes: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": exportable(root_id),
        "gen_ai.request.model": exportable(model),
        "gen_ai.usage.input_tokens": event.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": event.cached_tokens,
        "gen_ai.usage.output_tokens": event.output_tokens,
        "nursery_guard.request.attempt": event.attempt,
        "nursery_guard.request.waited_seconds": float(event.waited),
    }
    if not event.unpriced:
        attributes["nursery_guard.request.usd"] = float(event.usd)
    if event.replayed:
        attributes["nursery_guard.request.replayed"] = True
    if event.provider is not None:
        attributes["gen_ai.provider.name"] = exportable(
            _PROVIDERS.get(event.provider, event.provider)
        )
    if event.status is not None:
        attributes["http.response.status_code"] = event.status
    if event.error is not None:
        attributes["error.type"] = _request_error_type(event.status, event.error)
    return exportable(f"chat {model}"), attributes


def _request_error_type(status: int | None, error: str) -> str:
    """The HTTP status, else the exception's class. The text may be the server's own."""
    if status is not None and status >= 400:
        return str(status)
    name = re.match(r"cancelled$|\w+(Error|Exception|Timeout)(?=:|$)", error)
    return exportable(name[0]) if name else "_OTHER"


def of_queueing(seconds: float, *, began: bool) -> Attributes:
    return {"nursery_guard.queued_seconds": seconds, "nursery_guard.began": began}


def of_refusal(event: Refused) -> Attributes:
    return {
        "nursery_guard.refused.name": exportable(event.name),
        "nursery_guard.refused.gate": event.gate,
        "nursery_guard.refused.count": float(event.count),
        "nursery_guard.refused.limit": float(event.limit),
        "nursery_guard.refused.retryable": event.retryable,
    }


def of_end(state: State, refusals: int) -> Attributes:
    return {"nursery_guard.state": state.value, "nursery_guard.refusals": refusals}


def of_usage(whose: str, usage: Usage, unpriced: int) -> Attributes:
    """`whose` is "own" or "subtree". Dollars are left out if none of them is known."""
    attributes: Attributes = {f"nursery_guard.{whose}.tokens": usage.tokens}
    if usage.usd or not unpriced:
        attributes[f"nursery_guard.{whose}.usd"] = float(usage.usd)
    if unpriced:
        attributes[f"nursery_guard.{whose}.unpriced_requests"] = unpriced
    return attributes


def error_type(state: State, error: str | None) -> str:
    """The exception's class, else the end. Never the text, which can quote a prompt."""
    # A SyntaxError shows its place first, so the class is not always on the first line.
    name = re.search(r"^[\w.<>]+(?=[:;]|$)", error or "", re.MULTILINE)
    return exportable(name[0]) if name else state.value
