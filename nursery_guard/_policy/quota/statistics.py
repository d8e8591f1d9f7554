"""Snapshots of a quota."""

from collections.abc import Mapping

import attrs

from nursery_guard._policy.quota.rate import Rate


@attrs.frozen(kw_only=True)
class RateStatistics:
    """The requests that one rate applies to."""

    rate: Rate
    """Its limits."""
    in_use: int
    """The requests in flight, in all processes."""
    queued: int
    """The requests that wait for a lease, in all processes."""
    holders: tuple[str, ...]
    """The session id of each request in flight in this process."""
    waiters: tuple[str, ...]
    """The session id of each request that waits in this process, in the order of service."""


@attrs.frozen(kw_only=True)
class QuotaStatistics:
    """A snapshot of a quota. Other processes are counted as the store last reported them."""

    usd: float | None
    """The cap in dollars, if there is one."""
    spent: float
    """The dollars charged inside requests, by every process that has ever used the quota."""
    held: float
    """The dollars that requests in flight are expected to spend yet."""
    in_use: int
    """The requests in flight, including those of models that have no rate."""
    queued: int
    """The requests that wait for a lease, including those of models that have no rate."""
    paused: frozenset[str]
    """The providers that are paused."""
    rates: Mapping[str, RateStatistics]
    """Each rate, under the key that it was given."""
