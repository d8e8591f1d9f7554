"""Sending a message to a child, and telling the sender of one that was never read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from nursery_guard import NurseryGuardError, Session, State, Subagent
from nursery_guard._delegation.notices.format import Notice
from nursery_guard._delegation.notices.inbox import inbox_of
from nursery_guard._delegation.notices.mailbox import Letter
from nursery_guard._delegation.notices.outcome import text_of
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected, protected_contextmanager
from nursery_guard._util.text import one_line
from nursery_guard._util.threads import check_tree_thread

Fn = TypeVar("Fn", bound=Callable[..., object])

LONGEST = 10_000
"""Characters in a message."""
MOST_UNREAD = 20

RESUME_IT = "Resume it, with the message as its prompt."


class MessageError(NurseryGuardError):
    """A message was not sent. The text says why, and what to do instead, in words for a model."""


@protected
def send(child: Subagent[Any], text: str) -> None:
    """Put a message in the inbox of a child that is queued or running.

    The child gets it from `Inbox.drain` or `Inbox.receive`, as a `Notice` of the type "message",
    once and in the order of sending. If its run ends first, however that happens, the parent's
    inbox gets a notice of the type "undelivered" instead.

    A message wakes a child from `task_wait` or `delegation_read` too. A child that is in a
    foreground `task` call gets it when that call ends. If a model loop has taken a message and is
    stopped before its next request, the model reads it when the task is resumed.

    Args:
        child: The run that is to read it. As with `cancel`, having the handle is permission enough.
        text: Up to 10,000 characters.

    Raises:
        MessageError: The child has ended, is stopping, is a command or has 20 messages unread,
            or the text is blank or too long. Nothing was sent.
        RuntimeError: The caller is not in the tree's thread.

    Example:
        ```python
        child = start_subagent(session, loop.run, "Survey the tests")
        send(child, "Leave out the slow ones.")
        ```
    """
    check_type("child", child, Subagent)
    check_type("text", text, str)
    send_as(child, text_of(text), task_id=child.id, instead=RESUME_IT)


def send_as(child: Subagent[Any], text: str, *, task_id: str, instead: str) -> None:
    """`send`, for a sender that knows the child as `task_id`, and could do `instead`."""
    check_tree_thread(child.session, "an inbox")
    if child.state.ended or child.state is State.STOPPING:
        raise too_late(task_id, instead, stopping=not child.state.ended)
    inbox, run = inbox_of(child.session), child.session.run
    mailbox = inbox._mailbox
    if run in mailbox.refusing:
        raise MessageError(
            f"Not sent: {task_id} runs a command, which takes no messages. "
            f"Wait for its end, or stop it. {instead}"
        )
    if not text.strip():
        raise MessageError("Not sent: the message is empty.")
    if len(text) > LONGEST:
        raise MessageError(
            f"Not sent: a message may have {LONGEST:,} characters, and this has {len(text):,}. "
            "Make it shorter."
        )
    if len(mailbox.unread) >= MOST_UNREAD:
        raise MessageError(
            f"Not sent: {task_id} has {MOST_UNREAD} messages that it has not read yet. "
            "Wait until it has, or stop it."
        )
    if run not in mailbox.followed:
        mailbox.followed.add(run)
        child.on_end(functools.partial(_return_unread, child, task_id, instead))
    inbox._put_message(Letter(child, text))


def too_late(task_id: str, instead: str, *, stopping: bool = False) -> MessageError:
    what = "is stopping" if stopping else "has ended"
    return MessageError(f"Not sent: {task_id} {what}. {instead}")


@protected
def _return_unread(child: Subagent[Any], task_id: str, instead: str) -> None:
    parent = child.session.parent
    assert parent is not None
    mailbox = inbox_of(child.session)._mailbox
    mailbox.followed.remove(child.session.run)
    for message in mailbox.withdraw(child):
        notice = Notice(
            type="undelivered",
            task_id=task_id,
            message=one_line(message.text, 300),
            error=f"It ended before it read this message. {instead}",
        )
        inbox_of(parent)._add(notice)


# Runs that cannot read


@protected_contextmanager
def refusing_messages(session: Session) -> Iterator[None]:
    """Make `send` refuse this run for the length of the block, in which a command is at work."""
    refusing = inbox_of(session)._mailbox.refusing
    refusing.append(session.run)
    try:
        yield
    finally:
        refusing.remove(session.run)


def takes_no_messages(fn: Fn) -> Fn:
    """Mark a function that runs a command, so that its `Agent` refuses from admission on."""
    vars(fn)["_takes_no_messages"] = True
    return fn


def refuse_messages_if_marked(child: Subagent[Any], fn: Callable[..., object]) -> None:
    """Make `send` refuse this run until it ends, if `fn` has the mark of `takes_no_messages`."""
    while isinstance(fn, functools.partial) and not _is_marked(fn):
        fn = fn.func
    if _is_marked(fn):
        refusing = inbox_of(child.session)._mailbox.refusing
        refusing.append(child.session.run)
        child.on_end(functools.partial(refusing.remove, child.session.run))


def _is_marked(fn: object) -> bool:
    return "_takes_no_messages" in getattr(fn, "__dict__", ())
