"""The public face of a quota."""

import math
import os
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType

import trio

from nursery_guard import Session
from nursery_guard._policy.quota.backend import Backend, QuotaError
from nursery_guard._policy.quota.quota_gate import LocalGate, QuotaGate
from nursery_guard._policy.quota.quota_request import QueuedRequest
from nursery_guard._policy.quota.rate import Rate, check_positive
from nursery_guard._policy.quota.shared_gate import SharedGate
from nursery_guard._policy.quota.statistics import QuotaStatistics
from nursery_guard._util.checks import check_quantity, check_seconds, check_text, check_type
from nursery_guard._util.exceptions import leaves, raise_as_it_is
from nursery_guard._util.extras import check_in_trio, require
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.threads import check_thread


@protected
class Quota:
    """The gate that model requests go through. `open_quota` makes one.

    It can serve any number of trees in its own trio thread. From any other thread, its methods
    raise `RuntimeError`.
    """

    def __init__(self, gate: QuotaGate) -> None:
        self._gate = gate

    def __repr__(self) -> str:
        return f"<Quota {self._gate.name!r}>"

    def request(
        self, session: Session, model: str, *, tokens: int = 0, usd: float = 0
    ) -> AbstractAsyncContextManager[None]:
        """Hold a lease for one request to a model, for an `async with` block.

        Entering waits, in order, until the request fits the session's budgets, the quota's cap,
        the model's rate and any pause. The session keeps its permit meanwhile, and is not silent.
        What the session charges inside the block settles the estimate. This is for a client that
        `nursery_guard.meter` cannot meter.

        An estimate that is left at 0 is made for you, from what the model's requests have been
        charged lately. Until one has been charged, that is $1 and 100,000 tokens of a budget.
        Over four replies, it falls to the cost of the dearest one.

        Leaving never waits. A cancel gives back the lease, or the place in line.

        Args:
            session: The session that makes the request, and pays for it.
            model: The model that is really called, such as "acme/big".
            tokens: The estimate in tokens, input and output together.
            usd: The estimate in dollars.

        Raises:
            BudgetExhaustedError: A budget or the cap is used up, or became so during the wait.
            DeadlockError: The caller is already inside a request. Inside the block, any wait that
                would give up the permit raises this too.
            QuotaError: The store has become unusable. One that is only out of reach is waited for.
            RuntimeError: The quota is closed.

        Example:
            ```python
            async with quota.request(session, "acme/big", tokens=3_000, usd=0.02):
                reply = await client.ask(prompt)
                session.charge(usd=reply.usd, tokens=reply.tokens)
            ```
        """
        check_type("session", session, Session)
        check_text("model", model)
        check_quantity("tokens", tokens)
        check_quantity("usd", usd)
        request = QueuedRequest(session, model, [self._gate], pools=False)
        return request.attempt_costing(float(usd) or None, math.ceil(tokens) or None)

    def pause(self, provider: str, seconds: float) -> None:
        """Let no request go to a provider for a while, in any process. Call it after a 429.

        Afterwards its requests resume one at a time, at jittered gaps that shrink. Another pause
        soon after slows them down again, so the pace settles just under the provider's real limit.

        Args:
            provider: The text before a model's first slash.
            seconds: From now. A longer pause that is under way is not shortened.

        Raises:
            RuntimeError: The quota is closed.
        """
        check_text("provider", provider)
        if provider.find("/") > 0:
            raise ValueError(f"provider must be the text before a model's first '/': {provider!r}")
        check_seconds("seconds", seconds)
        self._gate.check_usable()
        self._gate.pause(provider, seconds)

    def statistics(self) -> QuotaStatistics:
        """Take a snapshot, without waiting for the store. This works after closing, too."""
        check_thread(self._gate.thread, "A quota")
        return self._gate.statistics()


@protected
def open_quota(
    rates: Mapping[str, Rate] = MappingProxyType({}),
    *,
    store: str | os.PathLike[str] | None = None,
    name: str = "default",
    usd: float | None = None,
    lease: float = 30,
) -> AbstractAsyncContextManager[Quota]:
    """Open a `Quota`, for an `async with` block around the trees that use it.

    Processes with the same `store` and `name` share the rates, the pauses and the cap. Spending is
    kept in the store, so a later run goes on from it. A run may change the settings once no other
    process has the quota open.

    While the store is out of reach, requests wait, with one warning in the log. Leaving the block,
    cancelled or not, reports the last spending. If there is any to report, it gives a lost or
    locked store ten seconds to return.

    If the store loses its data, all wait three seconds while the live processes restore the leases
    and the spending that they know of. An `allkeys` eviction policy lets a server drop the quota,
    so it draws a warning. A lock on an SQLite store draws one after five seconds.

    Args:
        rates: By model, or by provider. One applies to a model: its own, else its provider's. A
            provider's rate is shared by all those of its models that have none of their own.
        store: None for this process alone, the path of an SQLite file for one machine, or a
            `valkey://` or `redis://` URL for many (`valkeys://` or `rediss://` for TLS). A URL
            needs the `valkey` extra.
        name: Tells this quota from others in the same store.
        usd: A cap on all that is ever charged inside this quota's requests.
        lease: The seconds after which the leases of a process that has died come back. A live
            process renews its own, however long a request takes.

    Raises:
        QuotaError: On entering, if the store cannot be reached, is not a quota store, was written
            by a newer version, or is in use with other settings.

    Example:
        ```python
        rates = {"acme": Rate(requests_per_minute=500, tokens_per_minute=200_000)}
        async with open_quota(rates, store="quota.db", usd=20) as quota:
            ...
        ```
    """
    usd = check_settings(rates, name, usd)
    check_positive("lease", lease)
    if store is None:
        return LocalQuota().open(name, rates, usd)
    return _open_shared(SharedGate(name, rates, usd, store_at(store), lease))


def store_at(store: str | os.PathLike[str]) -> Backend:
    """Nothing is opened yet. No error repeats a URL, which may hold a password."""
    if isinstance(store, str) and "://" in store:
        require("coredis", extra="valkey")
        from nursery_guard._policy.quota.valkey import ValkeyBackend

        return ValkeyBackend(store)

    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be None, a path or a URL, not a {type(store).__name__}")
    path = os.fspath(store)
    check_text("store", path)
    if "@" in path and path.strip().lower().startswith(("redis", "valkey")) and ":" in path:
        raise ValueError("store looks like a URL, so it must be a str with '://' in it")
    from nursery_guard._policy.quota.sqlite import SqliteBackend

    return SqliteBackend(path)


def check_settings(rates: Mapping[str, Rate], name: str, usd: float | None) -> float | None:
    check_type("rates", rates, Mapping)
    for key, rate in rates.items():
        check_text("each key of rates", key)
        check_type(f"rates[{key!r}]", rate, Rate)
    check_text("name", name)
    if usd is None:
        return None
    check_quantity("usd", usd)
    return float(usd)


class LocalQuota:
    """A quota with no store. Openings share it, whether they overlap or follow each other."""

    def __init__(self) -> None:
        self._quota: Quota | None = None
        self._openings = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["LocalQuota"], tuple[()]]:
        return LocalQuota, ()  # another process can share a quota only through a store

    @protected_asynccontextmanager
    async def open(
        self, name: str, rates: Mapping[str, Rate], usd: float | None
    ) -> AsyncIterator[Quota]:
        """The settings count only the first time."""
        _check_in_trio()
        await trio.lowlevel.checkpoint()
        with self._lock:
            if self._quota is None:
                self._gate = LocalGate(name, rates, usd)
                self._gate.join_this_run()
                self._quota = Quota(self._gate)
            elif not self._openings:
                self._gate.reopen()
            elif self._gate.thread != threading.get_ident():
                raise QuotaError(
                    f"another thread is using the quota {name!r}. To share it between threads, "
                    "give [quota] a store in the config."
                )
            self._openings += 1
        try:
            yield self._quota
        finally:
            with self._lock:
                self._openings -= 1
                if not self._openings:
                    self._gate.close()


@protected_asynccontextmanager
async def _open_shared(gate: SharedGate) -> AsyncIterator[Quota]:
    _check_in_trio()
    gate.thread = threading.get_ident()  # `aio.enter` enters in another thread than made it
    error: BaseException | None = None  # raised outside the nursery, which would wrap it in a group
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gate.keep_in_touch)
            try:
                await gate.first_contact()
                yield Quota(gate)
            except BaseException as raised:
                error = raised
            nursery.cancel_scope.shield = True
            gate.close()
    except BaseExceptionGroup as group:  # a Ctrl-C during the last message
        error = next(leaves(group))
    if error is not None:
        raise_as_it_is(error)


def _check_in_trio() -> None:
    check_in_trio("open_quota", "nursery_guard.aio.enter(open_quota(...))")
