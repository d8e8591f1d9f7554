"""Background work whose result outlives its parent's context, and its process."""

from nursery_guard._delegation.delegations.service import Delegations
from nursery_guard._delegation.delegations.writer import Summariser
from nursery_guard._util.exports import publish

__all__ = ["Delegations", "Summariser"]

publish(__name__)
