"""The messages that a session has been sent and has not read.

Invariants:

- A message is for one run. It leaves by `take` while that run has its turn, or else by
  `withdraw` as that run ends. So it is read once, or its sender is told.
- Messages leave in the order in which they came.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import trio

from nursery_guard import State, Subagent
from nursery_guard._util.interrupts import protected_contextmanager


@attrs.frozen(eq=False)
class Letter:
    child: Subagent[Any]
    text: str
    interrupted: set[str] = attrs.Factory(set)
    """What it has already cut a wait for."""

    @property
    def due(self) -> bool:
        """Whether it may be read now.

        A resume that is queued, or was stopped in the queue, may be behind an earlier run.
        """
        return self.child.session.run == 1 or self.child.state in (State.RUNNING, State.WAITING)


@attrs.define(eq=False)
class InterruptibleWait:
    scope: trio.CancelScope
    interrupted: bool = False
    at_once: bool = False
    """Whether the message was there before the wait began."""

    def interrupt(self) -> None:
        self.interrupted = True
        self.scope.cancel()


@attrs.define(eq=False)
class Mailbox:
    unread: list[Letter] = attrs.Factory(list)
    followed: set[int] = attrs.Factory(set)
    """The runs at whose end `withdraw` will be called."""
    refusing: list[int] = attrs.Factory(list)
    """The runs that take no messages just now, each once for every reason."""
    _waits: set[InterruptibleWait] = attrs.Factory(set)

    def put(self, message: Letter) -> None:
        self.unread.append(message)
        if message.due:
            for wait in self._waits:
                wait.interrupt()

    def due(self) -> list[Letter]:
        return [message for message in self.unread if message.due]

    def take(self) -> list[Letter]:
        taken = self.due()
        self.unread = [message for message in self.unread if not message.due]
        return taken

    def withdraw(self, child: Subagent[Any]) -> list[Letter]:
        withdrawn = [message for message in self.unread if message.child is child]
        self.unread = [message for message in self.unread if message.child is not child]
        return withdrawn

    @protected_contextmanager
    def interrupting(self, scope: trio.CancelScope, awaited: str) -> Iterator[InterruptibleWait]:
        """Let an unread message cancel the scope of a wait for `awaited`.

        A message does that once for each thing awaited. Or else a session that never reads its
        inbox could never wait again.
        """
        wait = InterruptibleWait(scope)
        if any(awaited not in message.interrupted for message in self.due()):
            wait.at_once = True
            wait.interrupt()
        self._waits.add(wait)
        try:
            yield wait
        finally:
            self._waits.remove(wait)
        if wait.interrupted:
            for message in self.due():
                message.interrupted.add(awaited)
