"""The HTTP client of one tree, whose connections all of its loops share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from nursery_guard import RootSession, Session, SessionLocal
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected
from nursery_guard.events import Closed, Event

if TYPE_CHECKING:
    from nursery_guard.loop._http import HttpClient

_clients: SessionLocal[HttpClient | None] = SessionLocal("HTTP client", None)
_setting_up = SessionLocal("setting up the HTTP client", factory=lambda root: trio.Lock())


async def client_of(session: Session) -> HttpClient:
    """The tree's client. It is made on first use, and closed when the tree ends."""
    root = session.root
    client = _clients.get(root)
    if client is not None:
        return client
    async with _setting_up.get(root):
        client = _clients.get(root)
        if client is None:
            client = await run_blocking(_new_client, abandon=True)
            _clients.set(root, client)
            # A system task, because the tree would wait for a task of its own before it ended.
            trio.lowlevel.spawn_system_task(_close_with_tree, root, client)
    return client


def _new_client() -> HttpClient:
    """The import and the certificates take long enough to hold up other tasks."""
    from nursery_guard.loop._http import HttpClient

    return HttpClient()


@protected
async def _close_with_tree(root: RootSession, client: HttpClient) -> None:
    closed = trio.Event()

    def notice_the_end(event: Event) -> None:
        if isinstance(event, Closed):
            closed.set()

    try:
        if not root.state.ended:
            with root.observe(notice_the_end):
                await closed.wait()
    finally:
        with trio.CancelScope(shield=True):
            await client.aclose()
