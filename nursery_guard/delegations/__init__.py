"""Background work whose result outlives its parent's context, and its process."""

from nursery_guard._util.exports import publish
from nursery_guard.delegations._service import Delegations
from nursery_guard.delegations._writer import Summariser

__all__ = ["Delegations", "Summariser"]

publish(__name__)
