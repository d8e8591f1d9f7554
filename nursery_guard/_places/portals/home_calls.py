"""What a portal asks of its session. Everything here runs at home.

A request is a `functools.partial` of one of these functions, so that it can be pickled.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

import attrs
import trio

from nursery_guard import Session, SessionClosedError, Subagent, spawn_subagent, start_subagent
from nursery_guard._places.crossing.blocks import Block
from nursery_guard._places.crossing.call_server import CallServer, PendingCall, call_at_home
from nursery_guard._places.crossing.wire_messages import Message
from nursery_guard._util.checks import check_callable
from nursery_guard._util.enclosure import already_told, far_session
from nursery_guard._util.interrupts import call_user, protected

Function = Callable[..., Any]
Arguments = tuple[object, ...]
Options = dict[str, Any]


class Place(abc.ABC):
    """A kind of place in which a subagent's function can run."""

    name: str
    """The public function that puts code there."""
    shares_memory = True

    @abc.abstractmethod
    async def run(self, server: SessionServer, fn: Function, args: Arguments) -> Any:
        """Run `fn(portal, *args)` there, and return its value or raise."""


class Placed:
    """A subagent's function, whose body runs in some other place."""

    def __init__(self, place: Place, fn: Function) -> None:
        check_callable("fn", fn)
        if isinstance(fn, Placed):
            raise TypeError(f"fn must take a portal, but {fn!r} already has a place")
        self._place = place
        self._fn = fn
        self.__name__ = getattr(fn, "__name__", "subagent")

    def __repr__(self) -> str:
        return f"{self._place.name}({self.__name__})"

    @protected
    async def __call__(self, session: Session, *args: object) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._place.run(SessionServer(session, self._place), self._fn, args)


@attrs.frozen
class Identity:
    """The facts about a session that never change, and so can be copied to the far end."""

    id: str
    name: str
    model: str | None
    depth: int


@attrs.frozen
class Child:
    """How a far end names a subagent that it started."""

    id: str
    name: str
    reference: Subagent[Any] | int
    """The handle itself if memory is shared, or else the number under which the server keeps it."""


@protected
class SessionServer(CallServer):
    """Takes the calls of the portal of one session."""

    stand_in: Session
    """Once the far code has opened a tree: the root that takes that tree's charges."""

    def __init__(self, session: Session, place: Place) -> None:
        super().__init__()
        self.session = session
        self.identity = Identity(session.id, session.name, session.model, session.depth)
        self.grace = session.stop_grace
        self._place = place
        self._children: dict[int, Subagent[Any]] = {}
        self._numbers = itertools.count()

    def closed_error(self) -> Exception:
        name, id = self.identity.name, self.identity.id
        return SessionClosedError(f"The function of session {name!r} ({id}) has ended.")

    def _take_on_context(self, message: Message) -> None:
        """A session of a tree that the far code has opened belongs to that code's thread."""
        if message.variables.get(far_session) is None:
            message.variables = {
                variable: value
                for variable, value in message.variables.items()
                if not isinstance(value, Session)
            }
        super()._take_on_context(message)

    def place(self, fn: Function) -> Placed:
        return fn if isinstance(fn, Placed) else Placed(self._place, fn)

    def keep(self, child: Subagent[Any]) -> Child:
        if self._place.shares_memory:
            return Child(child.id, child.name, child)
        number = next(self._numbers)
        self._children[number] = child
        return Child(child.id, child.name, number)

    def find(self, child: Child) -> Subagent[Any]:
        reference = child.reference
        return self._children[reference] if isinstance(reference, int) else reference


# One-way: each is a `Report`


@attrs.frozen
class Heartbeat:
    partial: object
    topic = "heartbeat"

    def merge(self, later: Heartbeat) -> Heartbeat:
        return self if later.partial is ... else later

    def __call__(self, server: SessionServer) -> None:
        server.session.heartbeat(self.partial)


@attrs.frozen
class Charge:
    usd: Decimal
    """Not a float, so that merged charges add up exactly."""
    tokens: int
    model: str | None
    nested: bool = False
    """Whether it comes from a tree that the far code has opened."""
    told: tuple[object, ...] = ()
    """That tree's observers."""

    @staticmethod
    def of(usd: float, tokens: int, model: str | None, **options: Any) -> Charge:
        return Charge(Decimal(str(usd)), int(tokens), model, **options)

    @property
    def topic(self) -> Hashable:
        return self.model, self.nested, *map(id, self.told)

    def merge(self, later: Charge) -> Charge:
        return attrs.evolve(self, usd=self.usd + later.usd, tokens=self.tokens + later.tokens)

    def __call__(self, server: SessionServer) -> None:
        already_told.set(self.told)
        payer = server.stand_in if self.nested else server.session
        payer.charge(float(self.usd), self.tokens, model=self.model)


@attrs.frozen
class Cancel:
    child: Child

    @property
    def topic(self) -> Hashable:
        return self.child

    def merge(self, later: Cancel) -> Cancel:
        return self

    def __call__(self, server: SessionServer) -> None:
        server.find(self.child).cancel()


# With a reply


async def spawn(fn: Function, args: Arguments, options: Options, pending: PendingCall) -> Any:
    return await spawn_subagent(pending.server.session, pending.server.place(fn), *args, **options)


async def start(fn: Function, args: Arguments, options: Options, pending: PendingCall) -> Child:
    await trio.lowlevel.checkpoint_if_cancelled()
    server: SessionServer = pending.server
    return server.keep(start_subagent(server.session, server.place(fn), *args, **options))


async def wait(child: Child, pending: PendingCall) -> None:
    await pending.server.find(child).wait()


async def result(child: Child, pending: PendingCall) -> Any:
    return await pending.server.find(child).result()


async def call(fn: Function, args: Arguments, options: Options, pending: PendingCall) -> Any:
    return await call_at_home(fn, pending.server.session, *args, **options)


async def enter(fn: Function, args: Arguments, options: Options, pending: PendingCall) -> bool:
    return await Block(pending).hold(call_user(fn, pending.server.session, *args, **options))
