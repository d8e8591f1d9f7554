"""One run of a program under the relay, with its subagents in the tree."""

import os
import tempfile
from collections.abc import AsyncIterator, Container, Mapping, Sequence
from pathlib import Path

import httpx2
import trio

from nursery_guard import Session
from nursery_guard._metering import has_dollar_cap, meter_of
from nursery_guard._metering.relay import serve_relay, without_proxy
from nursery_guard._programs.guard.claude import ClaudeCode
from nursery_guard._programs.guard.client import Client, GuardError
from nursery_guard._programs.guard.codex import Codex
from nursery_guard._programs.guard.mirror import SubagentMirror
from nursery_guard._programs.guard.opencode import Opencode
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager

CLIENTS: dict[str, type[Client]] = {"claude": ClaudeCode, "codex": Codex, "opencode": Opencode}
"""By the name of the program."""


def client_for(program: str) -> type[Client]:
    return CLIENTS.get(Path(program).name.removesuffix(".exe"), Client)


@protected_asynccontextmanager
async def open_guard(
    session: Session,
    kind: type[Client],
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    cwd: str | os.PathLike[str] = ".",
    has_person: bool = False,
    flagged_limits: Container[str] = (),
) -> AsyncIterator[Client]:
    """Give a client whose `command` and `environment` are to be run inside the block.

    The program's own requests are the session's, and its subagents are the session's children.
    However the block ends, it ends those subagents.

    Raises:
        GuardError: The program cannot be guarded, or cannot be kept to a cap in dollars.
    """
    mirror = SubagentMirror(session)
    client = kind(
        mirror=mirror,
        command=list(command),
        environment=dict(environment),
        cwd=Path(cwd),
        has_person=has_person,
        flagged_limits=flagged_limits,
    )
    upstreams = await client.upstreams()
    if not upstreams and meter_of(session)._is_offline:
        raise GuardError(
            f"{Path(command[0]).name} cannot be relayed, so it cannot be kept offline."
        )
    # A program that is a subagent reports what it spends, but the person's own program does not.
    if not upstreams and has_person and has_dollar_cap(meter_of(session), session):
        raise GuardError(
            f"{Path(command[0]).name} is set up for a provider whose requests cannot be relayed, "
            "so it cannot be kept to --budget, or to a config's cap in dollars."
        )

    @protected_asynccontextmanager
    async def payer(headers: httpx2.Headers) -> AsyncIterator[Session]:
        async with mirror.paying(*await client.sender(headers)) as paying:
            yield paying

    watching = trio.CancelScope()

    @protected
    async def watch() -> None:
        with watching:
            await client.watch()

    with tempfile.TemporaryDirectory(prefix="nursery-guard-") as folder:
        try:
            async with serve_relay(upstreams, payer, client.pages()) as relay:
                client.environment |= without_proxy(client.environment)
                await client.prepare(relay, Path(folder))
                session.start_soon(watch)
                yield client
        finally:
            watching.cancel()
            client.find_ends()
            mirror.end_all()
            with trio.CancelScope(shield=True):
                await mirror.settle()
