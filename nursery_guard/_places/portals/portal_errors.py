"""What can go wrong between processes."""

from typing import Any, NoReturn

from nursery_guard import NurseryGuardError


class SubagentLostError(NurseryGuardError):
    """The subagent's process or actor died, or fell silent and was killed.

    Its subtree has been cancelled, and it is not run again. Every `charge` that had returned
    is counted.
    """


class PlacementError(NurseryGuardError):
    """The subagent's process or actor had not started, and loaded its function, in time."""


class UnpicklableError(NurseryGuardError):
    """Something could not be carried between processes. The message names it."""


class RemoteError(NurseryGuardError):
    """Stands for an exception that could not be carried between processes.

    Its message is the text of that exception's traceback.
    """


class Missing:
    """Takes the place of a value that could not cross, and raises the reason when it is used."""

    def __init__(self, error: UnpicklableError) -> None:
        self._error = error

    def __repr__(self) -> str:
        return f"<{self._error}>"

    def __reduce__(self) -> Any:
        return Missing, (self._error,)

    def __call__(self, *_: object) -> NoReturn:
        raise self._error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._error
