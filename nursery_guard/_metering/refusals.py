"""How a refusal travels: to an SDK as a reply, and from there to the parent as our own error."""

import json
from contextlib import suppress

from nursery_guard import NurseryGuardError, Session, SessionLocal
from nursery_guard._metering.replies import Reply
from nursery_guard._metering.settings import upward

CODE = "nursery_guard_refusal"
"""In a refusal's body, and so in the text of the error that any SDK or framework makes of it."""
STATUS = 402
MARK = (b"x-nursery-guard", CODE.encode())
HEADERS = [(b"content-type", b"application/json"), (b"x-should-retry", b"false"), MARK]

_MOST_CAUSES = 100
last_refusal = SessionLocal[NurseryGuardError | None]("the last refused request", None)


def body(message: str) -> bytes:
    """An error in a form that the SDKs of all the APIs show."""
    error = {"type": "error", "error": {"type": CODE, "code": CODE, "message": message}}
    return json.dumps(error).encode()


def refuse(reply: Reply, message: str, status: int = STATUS) -> None:
    reply.begin(status, HEADERS)
    reply.add(body(message))


def remember(session: Session, refusal: NurseryGuardError) -> None:
    """If the SDK's error for this refusal ends the subagent, its parent gets the refusal."""
    for each in upward(session):
        last_refusal.set(each, refusal)
        if each.parent is not None:
            each.translate_failure(as_refusal)
            return


def as_refusal(session: Session, error: Exception) -> Exception:
    """The refusal of the session's request, if that is what the error reports. Else the error."""
    refusal = last_refusal.get(session)
    if refusal is None or isinstance(error, NurseryGuardError) or not _reports_refusal(error):
        return error
    refusal.__cause__ = error
    return refusal


def _reports_refusal(error: BaseException) -> bool:
    """Frameworks wrap an SDK's error in their own. A group counts only if all of it does."""
    for _ in range(_MOST_CAUSES):
        if isinstance(error, BaseExceptionGroup):
            return all(map(_reports_refusal, error.exceptions))
        with suppress(AttributeError):
            if "x-nursery-guard" in error.response.headers:  # type: ignore[attr-defined]
                return True
        if CODE in str(error):  # an error from another process has kept only its text
            return True
        if error.__cause__ is None:
            break
        error = error.__cause__
    return False
