"""Delegations on disk. Every call blocks, and is safe from several threads and processes."""

from nursery_guard._delegation.store.delegation import Delegation, Listing, Status
from nursery_guard._delegation.store.names import project_name
from nursery_guard._delegation.store.store import Store, find_stores
from nursery_guard._delegation.store.store_errors import (
    DamagedFileError,
    InvalidNameError,
    UnknownDelegationError,
)
from nursery_guard._util.exports import publish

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
