"""From the `store` that a user gives to its backend."""

import os

from nursery_guard._policy.quota.backend import Backend
from nursery_guard._util.checks import check_text
from nursery_guard._util.extras import require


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
