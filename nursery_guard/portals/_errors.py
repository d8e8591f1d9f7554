"""What can go wrong between processes."""

from nursery_guard import NurseryGuardError


class SubagentLostError(NurseryGuardError):
    """The subagent's process or actor died, or fell silent and was killed.

    Its subtree has been cancelled, and it is not run again. Charges that it had not yet sent
    are lost.
    """


class PlacementError(NurseryGuardError):
    """The subagent's process or actor had not started, and loaded its function, in time."""


class UnpicklableError(NurseryGuardError):
    """Something could not be carried between processes. The message names it."""


class RemoteError(NurseryGuardError):
    """Stands for an exception that could not be carried between processes.

    Its message is the text of that exception's traceback.
    """
