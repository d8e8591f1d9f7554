"""Acting out a generated tree with real subagents."""

import contextlib
import math
from typing import Any

import attrs
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    DeadlockError,
    NurseryGuardError,
    Session,
    SpawnRefusedError,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from nursery_guard._testing.assertions import budgets_played
from nursery_guard._testing.trees import Fault, InjectedError, Node
from nursery_guard.notices import MessageError, inbox_of, send
from nursery_guard.patterns import Retry, map_subagents, race_subagents, retry_subagent
from nursery_guard.quota import Quota

_ESTIMATE = 1
"""The dollars that each request expects to cost. Generated costs lie on both sides of it."""


async def play(session: Session, node: Node, quota: Quota | None = None) -> None:
    """Act out `node` in `session`, carrying on past refusals and its children's failures.

    Args:
        session: Stands for `node`. Each child of `node` becomes a subagent.
        node: A tree from `trees`, or one that you built.
        quota: The gate for the tree's requests. Without one, each is only a `Session.expense`.

    Raises:
        InjectedError: `node` has a `raise` fault. One from a helper task or a linked child fails
            the session instead.

    Example:
        ```python
        with suppress(InjectedError):
            async with open_session() as root:
                await play(root, tree)
        assert_no_leaks(root)
        ```
    """
    fault = node.fault
    try:
        if fault and fault.kind in ("raise", "cancel"):
            session.start_soon(_strike, session, fault)
        if node.sends_at:
            session.start_soon(_send_messages, session, node.sends_at)
        await _work(session, node, quota)
        await _launch_children(session, node, quota)
        if node.siblings and session.parent:
            live = session.parent.children
            with contextlib.suppress(DeadlockError):
                await wait_any(live[index % len(live)] for index in node.siblings)
        await _work(session, node, quota)
        if fault and fault.kind == "raise" and not fault.seconds:
            raise InjectedError(session.id)
    finally:
        if fault and fault.kind == "shielded_cleanup":
            with trio.CancelScope(shield=True):
                await trio.sleep(fault.seconds)
                await _launch(session, Node(), quota)


async def _work(session: Session, node: Node, quota: Quota | None) -> None:
    if node.usd is None:
        await trio.sleep(node.work)
    else:
        with contextlib.suppress(BudgetExhaustedError):
            async with _request(session, node, quota):
                await trio.sleep(node.work)
                session.charge(usd=node.usd)
    if node.reads:
        for notice in inbox_of(session).drain():
            session.heartbeat(notice)


def _request(
    session: Session, node: Node, quota: Quota | None
) -> contextlib.AbstractAsyncContextManager[object]:
    if quota is None:
        return session.expense(usd=_ESTIMATE)
    return quota.request(session, node.model or "model", usd=_ESTIMATE)


async def _strike(session: Session, fault: Fault) -> None:
    await trio.sleep(fault.seconds)
    if fault.kind == "cancel":
        session.cancel()
    elif fault.seconds:
        raise InjectedError(session.id)


async def _send_messages(session: Session, times: tuple[float, ...]) -> None:
    began = trio.current_time()
    for number, seconds in enumerate(sorted(times), 1):
        await trio.sleep_until(began + seconds)
        for child in session.children:
            with contextlib.suppress(MessageError):
                send(child, f"message {number} for run {child.session.run} of {child.id}")


async def _launch_children(parent: Session, node: Node, quota: Quota | None) -> None:
    if node.pattern is not None and node.children:
        await _launch_as_pattern(parent, node, quota)
    elif node.parallel:
        async with trio.open_nursery() as nursery:
            for child in node.children:
                nursery.start_soon(_launch, parent, child, quota)
    else:
        for child in node.children:
            await _launch(parent, child, quota)


async def _launch_as_pattern(parent: Session, node: Node, quota: Quota | None) -> None:
    async def contend(session: Session, child: Node) -> None:
        await _attempt(session, child, quota)

    first = node.children[0]
    options = _options(parent, first)
    options["retry"] = Retry(first.attempts)
    with (
        contextlib.suppress(NurseryGuardError, InjectedError),
        trio.move_on_after(_patience(first)),
    ):
        if node.pattern == "race":
            await race_subagents(parent, contend, node.children, **options)
        else:
            options["return_exceptions"] = node.pattern == "map_with_exceptions"
            await map_subagents(parent, contend, node.children, **options)


async def _launch(parent: Session, node: Node, quota: Quota | None) -> None:
    options = _options(parent, node)
    with contextlib.suppress(NurseryGuardError, InjectedError), trio.move_on_after(_patience(node)):
        if node.start == "monitor":
            start_monitor(parent, play, node, quota)
        elif node.start != "foreground":
            await _launch_in_background(parent, node, quota, options)
        elif node.attempts > 1:
            retry = Retry(node.attempts)
            await retry_subagent(parent, _attempt, node, quota, retry=retry, **options)
        else:
            await spawn_subagent(parent, play, node, quota, **options)


async def _launch_in_background(
    parent: Session, node: Node, quota: Quota | None, options: dict[str, Any]
) -> None:
    child = start_subagent(parent, play, node, quota, linked=node.start == "linked", **options)
    if node.resume_after is not None:
        await trio.sleep(node.resume_after)
        follow_up = Node(work=node.work, reads=node.reads, usd=node.usd)
        with contextlib.suppress(SpawnRefusedError):
            child = resume_subagent(parent, child, play, follow_up, quota)
    if _patience(node) != math.inf:
        await child.result()


async def _attempt(session: Session, node: Node, quota: Quota | None) -> None:
    """The fault spares the third attempt, so that some retries succeed and others run out."""
    await play(session, node if session.run < 3 else attrs.evolve(node, fault=None), quota)


def _options(parent: Session, node: Node) -> dict[str, Any]:
    if node.budget is None:
        return {"model": node.model}
    budget = Budget(usd=node.budget, hard=node.hard)
    budgets_played.get(parent.root).append(budget)
    return {"model": node.model, "budget": budget}


def _patience(node: Node) -> float:
    """How long the node's caller waits for it."""
    if node.fault and node.fault.kind == "caller_timeout":
        return node.fault.seconds
    return math.inf
