"""The error of a quota that cannot be shared."""

from nursery_guard import NurseryGuardError


class QuotaError(NurseryGuardError):
    """A quota's store cannot be used, or the processes that share it disagree on the settings.

    The message names the store and the cause. It never holds a password.
    """
