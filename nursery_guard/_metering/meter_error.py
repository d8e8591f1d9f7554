"""The meter's own refusal."""

from nursery_guard import NurseryGuardError


class MeterError(NurseryGuardError):
    """The meter did not send a request, because it could not have accounted for it.

    The request belongs to no tree, or it has no price under a cap in dollars. The message says
    which, and what to do. A request that a budget cannot pay for raises `BudgetExhaustedError`.
    """
