"""An approval request as an MCP form, and the filled form as an approver's answer."""

from typing import Any

from mcp import types
from mcp.server.session import ServerSession

from nursery_guard.approval import Answer

FORM: dict[str, Any] = {
    "type": "object",
    "properties": {
        "answer": {"type": "string", "title": "Answer", "enum": [each.value for each in Answer]},
        "note": {
            "type": "string",
            "title": "Note",
            "description": "The agent gets it with a Deny.",
        },
    },
    "required": ["answer"],
}


def can_elicit(session: ServerSession) -> bool:
    """A client that names no mode has forms, which were the only one at first."""
    modes = session.client_capabilities.elicitation if session.client_capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def answer_in(reply: object) -> str:
    if not isinstance(reply, types.ElicitResult) or reply.action != "accept" or not reply.content:
        return Answer.DENY
    answer, note = str(reply.content.get("answer") or Answer.DENY), reply.content.get("note")
    # The note never stands alone, or one that read "Allow once" would be taken for the answer.
    return f"{answer}: {note}" if note and answer == Answer.DENY else answer
