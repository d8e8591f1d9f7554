"""Which settings a session's requests are metered by."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Container, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import trio

from nursery_guard import RootSession, Session, SessionLocal, Subagent, current_session
from nursery_guard._metering.journal.journal_file import path_of
from nursery_guard._metering.journal.recording import Journal, Sample, open_journal
from nursery_guard._metering.metered_model import MeteredModel, look_up
from nursery_guard._metering.replies import Reply, open_replies
from nursery_guard._policy.config import quota_identity
from nursery_guard._util.checks import check_type
from nursery_guard._util.enclosure import far_session
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard.config import Config, Price, Provider
from nursery_guard.quota import Quota

if TYPE_CHECKING:
    from nursery_guard.portals import Portal

JournalPath = str | os.PathLike[str] | None

_meters = SessionLocal["Meter | None"]("meter", None)
_blocks = SessionLocal[list["Meter | None"]]("meters in turn", factory=lambda session: [])
"""The meter that a session had before any block, and then that of each of its open blocks."""


@attrs.frozen(kw_only=True)
class FarMeter:
    """What a tree can use only through the session around it, in another thread or process."""

    portal: Portal | None = None
    """The way to that session. A thread that no place started has none."""
    quotas: tuple[object, ...] = ()
    """The keys of the quotas there."""
    journal: Path | None = None
    has_dollar_cap: bool = False


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Meter:
    """The prices, providers, quota and journal over a session. `open_meter` gives one."""

    _prices: Mapping[str, Price] = attrs.Factory(dict)
    _providers: Mapping[str, Provider] = attrs.Factory(dict)
    _quotas: Mapping[object, Quota] = attrs.Factory(dict)
    """Innermost first, each under a key that is equal for two openings of one quota."""
    _journal: Journal | None = None
    _sample: Sample = attrs.Factory(Sample)
    _is_offline: bool = False
    _far: FarMeter = attrs.Factory(FarMeter)
    _relays: dict[str, str] = attrs.Factory(dict)
    """The upstream at each address of the open relays. The meters of one tree share this."""
    _models: dict[tuple[str, str | None], MeteredModel] = attrs.Factory(dict)

    @property
    def quota(self) -> Quota | None:
        """The nearest quota over its requests, if there is any. Read its `statistics()`."""
        return next(iter(self._quotas.values()), None)

    @property
    def _journal_path(self) -> Path | None:
        return self._far.journal if self._journal is None else self._journal.path

    def _model(self, name: str, url: str | None) -> MeteredModel:
        if (name, url) not in self._models:
            self._models[name, url] = look_up(name, url, self._prices, self._providers)
        return self._models[name, url]


def with_settings(meter: Meter, config: Config, quota: Quota | None, key: object = None) -> Meter:
    """A meter inside `meter`. Its own prices and providers win, and both quotas bind it."""
    prices, providers = {**meter._prices, **config.prices}, {**meter._providers, **config.providers}
    if (prices, providers) != (meter._prices, meter._providers):
        meter = attrs.evolve(meter, prices=prices, providers=providers, models={})
    if quota is not None and quota not in meter._quotas.values():
        meter = attrs.evolve(meter, quotas={key or quota: quota, **meter._quotas})
    return meter


def has_dollar_cap(meter: Meter, session: Session) -> bool:
    caps = [budget.usd for budget in session.budgets]
    caps += [quota._gate.usd for quota in meter._quotas.values()]
    return meter._far.has_dollar_cap or any(cap is not None for cap in caps)


def upward(session: Session) -> Iterator[Session]:
    """The session and all above it, through the open trees of this thread around its own."""
    while True:
        yield session
        above = session.parent
        if above is None:
            above = session.root.enclosing
            if above is None or not above.is_in_this_thread or above.root.state.ended:
                return
        session = above


def meter_of(session: Session) -> Meter:
    """The nearest meter over the session. With none, its outermost tree here inherits one."""
    for each in upward(session):
        meter = _meters.get(each)
        if meter is not None:
            return meter
    meter = _inherited(each.root.enclosing, each.root.enclosure)
    if each.is_in_this_thread:
        _meters.set(each, meter)
    return meter


def set_meter(session: Session, meter: Meter) -> None:
    _meters.set(session, meter)


def name_sample(root: RootSession, name: str, others: Container[str] = ()) -> None:
    """Among equal requests, give this tree's the replies that a tree of this name had before.

    `others` are the names of the trees beside it, whose replies it must leave to them.
    """
    set_meter(root, attrs.evolve(meter_of(root), sample=Sample(name, others)))


def _inherited(around: Session | None, enclosure: object) -> Meter:
    """The meter for a tree that has no open tree around it in its own thread."""
    if enclosure is not None:
        from nursery_guard._places.portals import PortalEnclosure  # few programs need the places

        if isinstance(enclosure, PortalEnclosure) and (
            around is None or around.id == enclosure.session_id
        ):
            meter: Meter = enclosure.call_blocking(_seen_from_afar)
            return attrs.evolve(meter, far=attrs.evolve(meter._far, portal=enclosure.way_home))
    return Meter() if around is None or around.root.state.ended else _seen_from_afar(around)


@protected
def _seen_from_afar(session: Session) -> Meter:
    """A copy of the session's meter that can be pickled. Any thread may call this."""
    meter = meter_of(session)
    return Meter(
        prices=meter._prices,
        providers=meter._providers,
        is_offline=meter._is_offline,
        relays=dict(meter._relays),
        far=FarMeter(
            quotas=(*meter._quotas, *meter._far.quotas),
            journal=meter._journal_path,
            has_dollar_cap=has_dollar_cap(meter, session),
        ),
    )


def _meter_of_caller() -> Meter:
    around = None
    with suppress(RuntimeError):
        around = current_session()
    if around is not None and around.is_in_this_thread and not around.root.state.ended:
        return meter_of(around)
    return _inherited(around, far_session.get())


@protected_asynccontextmanager
async def new_meter(
    session: Session | None,
    config: Config,
    quota: Quota | None = None,
    journal: JournalPath = None,
    offline: bool = False,
) -> AsyncIterator[Meter]:
    """Open what a meter needs, without giving it to any session yet.

    It is inside the meter of that session, or with None, inside that of the calling code.
    """
    meter = _meter_of_caller() if session is None else meter_of(session)
    if offline and journal is None and meter._journal_path is None:
        raise ValueError("offline needs a journal to take the replies from")
    meter = attrs.evolve(meter, is_offline=offline or meter._is_offline)
    async with AsyncExitStack() as stack:
        if journal is not None and path_of(journal) != meter._journal_path:
            opening = open_journal(path_of(journal), to_write=not meter._is_offline)
            meter = attrs.evolve(meter, journal=await stack.enter_async_context(opening))
        key = None if quota is not None else quota_identity(config)
        if key is not None and key not in (*meter._quotas, *meter._far.quotas):
            quota = await stack.enter_async_context(config.open_quota())
        yield with_settings(meter, config, quota, key)


def open_meter(
    session: Session,
    config: Config = Config(),  # noqa: B008 (it is frozen)
    *,
    quota: Quota | None = None,
    journal: JournalPath = None,
    offline: bool = False,
) -> AbstractAsyncContextManager[Meter]:
    """Meter a session and all below it by a config's settings, for an `async with` block.

    Requests are metered without this too, by the tree's capacity and budgets and at list prices.
    This adds the config's `[prices]`, `[providers]`, `[rates]` and `[quota]`. It covers trees that
    are opened inside the session, in any place. A meter inside another adds its settings to the
    outer one's.

    No subagent outlives its meter. Leaving the block waits for the subagents that were started in
    it, and for the session's own streams. If the block raises or is cancelled, they are cancelled
    first.

    Args:
        session: The session, which is usually a root.
        config: The settings. Its limits and its budget are for `Config.open_session`.
        quota: An open quota, to use in place of the config's.
        journal: A file that keeps each finished reply. A request that equals a stored one gets
            that reply at once, and is charged to the budgets but not to the quota. Each stored
            reply is used once in the block, or in all the blocks that overlap it.
        offline: Whether to send nothing. A request that is not stored is then refused.

    Returns:
        An async context manager that gives the `Meter`.

    Raises:
        QuotaError: On entering, if the quota's store cannot be used.
        JournalError: On entering, if the journal cannot be used.
        ValueError: On entering, if it is `offline` with no journal.

    Example:
        ```python
        config = load_config("nursery-guard.toml")
        async with config.open_session() as root, open_meter(root, config):
            await spawn_subagent(root, research)
        ```
    """
    check_type("session", session, Session)
    check_type("config", config, Config)
    if quota is not None:
        check_type("quota", quota, Quota)
    check_type("offline", offline, bool)
    return _metering(session, new_meter(session, config, quota, journal, offline))


@protected_asynccontextmanager
async def _metering(
    session: Session, opening: AbstractAsyncContextManager[Meter]
) -> AsyncIterator[Meter]:
    await trio.lowlevel.checkpoint()
    async with opening as meter:
        blocks, older = _blocks.get(session), set(session.children)
        older_replies = set(open_replies.get(session).values())
        blocks += [meter] if blocks else [_meters.get(session), meter]
        _meters.set(session, meter)
        try:
            yield meter
            while started := _started_since(session, older):
                await started[0].wait()
            for stream in _streams_since(session, older_replies):
                await stream.wait_for_end()
        finally:
            with trio.CancelScope(shield=True):
                while started := _started_since(session, older):
                    for child in started:
                        child.cancel()
                    await started[0].wait()
                for stream in _streams_since(session, older_replies):
                    stream.scope.cancel()
                    await stream.wait_for_end()
            blocks.remove(meter)  # two tasks may leave their blocks in any order
            _meters.set(session, blocks[-1] if len(blocks) > 1 else blocks.pop())


def _streams_since(session: Session, older: set[Reply]) -> list[Reply]:
    replies = open_replies.get(session).values()
    return [reply for reply in replies if reply not in older and not reply.is_download]


def _started_since(session: Session, older: set[Subagent[Any]]) -> list[Subagent[Any]]:
    children = (child for child in session.children if not child.session.is_monitor)
    return [child for child in children if child not in older]
