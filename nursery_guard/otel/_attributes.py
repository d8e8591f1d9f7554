"""What spans are called and what they say.

The `gen_ai.*` and `error.type` keys are those of the semantic conventions, whose package is no
part of the API.
"""

import re

from nursery_guard import Session, State, Usage
from nursery_guard._util.text import encodable
from nursery_guard.events import Refused

Attributes = dict[str, str | bool | float]


def of_root(id: str) -> tuple[str, Attributes]:
    """The span's name, and the attributes that it starts with."""
    return "invoke_workflow", {
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.conversation.id": encodable(id),
        "nursery_guard.id": encodable(id),
        "nursery_guard.run": 1,
        "nursery_guard.depth": 1,
    }


def of_child(session: Session, parent: Session) -> tuple[str, Attributes]:
    """The same for a subagent, or for a monitor, which is no agent."""
    texts = {
        "gen_ai.conversation.id": session.root.id,
        "nursery_guard.id": session.id,
        "nursery_guard.parent_id": parent.id,
    }
    operation = "monitor" if session.is_monitor else "invoke_agent"
    if not session.is_monitor:
        texts["gen_ai.operation.name"] = operation
        texts["gen_ai.agent.id"] = session.id
        texts["gen_ai.agent.name"] = session.name
    if session.model is not None:
        provider, slash, model = session.model.partition("/")
        texts["gen_ai.request.model"] = model if slash else session.model
        if slash:
            texts["gen_ai.provider.name"] = provider
    attributes: Attributes = {key: encodable(text) for key, text in texts.items()}
    attributes |= {"nursery_guard.run": session.run, "nursery_guard.depth": session.depth}
    return encodable(f"{operation} {session.name}"), attributes


def of_queueing(seconds: float, *, began: bool) -> Attributes:
    return {"nursery_guard.queued_seconds": seconds, "nursery_guard.began": began}


def of_refusal(event: Refused) -> Attributes:
    return {
        "nursery_guard.refused.name": encodable(event.name),
        "nursery_guard.refused.gate": event.gate,
        "nursery_guard.refused.count": float(event.count),
        "nursery_guard.refused.limit": float(event.limit),
        "nursery_guard.refused.retryable": event.retryable,
    }


def of_end(state: State, refusals: int, own: Usage, subtree: Usage) -> Attributes:
    return {
        "nursery_guard.state": state.value,
        "nursery_guard.refusals": refusals,
        "nursery_guard.own.usd": float(own.usd),
        "nursery_guard.own.tokens": own.tokens,
        "nursery_guard.subtree.usd": float(subtree.usd),
        "nursery_guard.subtree.tokens": subtree.tokens,
    }


def error_type(state: State, error: str | None) -> str:
    """The exception's class, else the end. Never the text, which can quote a prompt."""
    # A SyntaxError shows its place first, so the class is not always on the first line.
    name = re.search(r"^[\w.<>]+(?=:|$)", error or "", re.MULTILINE)
    return name[0] if name else state.value
