"""What a run has to show, as plain text, whatever the user's objects do when they are looked at."""

from typing import Any

import attrs

from nursery_guard import Session, SessionLocal, State, Subagent
from nursery_guard._util.checks import check_text
from nursery_guard._util.exceptions import is_a
from nursery_guard._util.ids import without_session_ids
from nursery_guard._util.keys import Keys
from nursery_guard._util.logs import log_failure
from nursery_guard._util.text import describe, one_line

STATUSES = {
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.CANCELLED: "stopped",
    State.TIMED_OUT: "timeout",
}
"""A notice's word for each end."""


def text_of(value: object, *, otherwise: str = "") -> str:
    """`str(value)`, except that it never raises and never gives a subclass of `str`.

    `otherwise` stands in for None, and for a value that will not be made text.
    """
    if value is None:
        return otherwise
    try:
        text = value if is_a(value, str) else str(value)
    except BaseException as error:  # whatever it is, the caller has work to finish
        kind = type(value).__name__
        log_failure(error, "a %s could not be made text", kind)
        return otherwise or f"[a {kind} that could not be shown]"
    return str.__str__(text)


_cut_short = SessionLocal[dict[int, str]]("answers cut short", factory=lambda session: {})
"""By the number of the run."""


def mark_cut_short(session: Session, why: str) -> None:
    """Say that this run had to answer before its work was done.

    The run still completes. Wherever the parent's model gets the result, it reads "This answer
    was cut short, and may be incomplete: " and then the reason. A resumed run starts unmarked.

    Args:
        session: The run that is about to answer.
        why: A clause with no full stop, such as "its budget was spent".
    """
    check_text("why", why)
    _cut_short.get(session)[session.run] = text_of(why)


def partial_of(child: Subagent[Any], *, otherwise: str = "") -> str:
    """The latest work that a run has reported, with secrets hidden."""
    return Keys().hide_in_unfinished(text_of(child.partial, otherwise=otherwise))


def fit_for_a_model(error_text: str, session: Session) -> str:
    """An error's text without secrets or session ids. Do this before a cut can halve either."""
    return without_session_ids(Keys().hide_in_error(error_text), session.root.id)


@attrs.frozen
class OutcomeText:
    """Each text has its secrets hidden."""

    text: str
    """The result, or the partial work if there is an `error`."""
    error: str | None = None
    """The type and the message of what ended the run."""
    message: str | None = None
    """That message alone."""
    warning: str | None = None
    """What the reader of a result must know, if `mark_cut_short` was called."""


def outcome_of(child: Subagent[Any], task_id: str, *, earlier_partial: str = "") -> OutcomeText:
    """How a run has ended, for a reader that knows it as `task_id`. This collects its failure."""

    def shown(text: str) -> str:
        parts = text.split(f"({child.id})")
        return f"({task_id})".join(fit_for_a_model(part, child.session) for part in parts)

    try:
        value = child.result_nowait()
    except Exception as error:
        partial = partial_of(child, otherwise=earlier_partial)
        return OutcomeText(partial, shown(describe(error)), shown(text_of(error)))
    why = _cut_short.get(child.session, {}).get(child.session.run)
    warning = (
        why and f"This answer was cut short, and may be incomplete: {one_line(shown(why), 200)}."
    )
    return OutcomeText(Keys().hide(text_of(value)), warning=warning)
