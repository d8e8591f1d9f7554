"""Background work whose result outlives its parent's context, and its process."""

from nursery_guard.delegations._keeper import Summariser
from nursery_guard.delegations._service import Delegations

__all__ = ["Delegations", "Summariser"]
