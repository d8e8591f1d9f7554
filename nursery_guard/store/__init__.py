"""Delegations on disk. Every call blocks, and is safe from several threads and processes."""

from nursery_guard._util.exports import publish
from nursery_guard.store._delegation import Delegation, Listing, Status
from nursery_guard.store._errors import (
    DamagedFileError,
    InvalidNameError,
    UnknownDelegationError,
)
from nursery_guard.store._names import project_name
from nursery_guard.store._store import Store, find_stores

__all__ = [
    "DamagedFileError",
    "Delegation",
    "InvalidNameError",
    "Listing",
    "Status",
    "Store",
    "UnknownDelegationError",
    "find_stores",
    "project_name",
]

publish(__name__)
