"""What the store raises, apart from the OSError of a write that the disk refused."""

from pathlib import Path

from nursery_guard import NurseryGuardError
from nursery_guard._util.text import printable


class InvalidNameError(NurseryGuardError, ValueError):
    """An id, project or session that cannot safely name a file. Nothing was opened."""


class UnknownDelegationError(NurseryGuardError, LookupError):
    """No delegation has this id."""

    def __init__(self, id: str) -> None:
        super().__init__(f"there is no delegation with the id {id}")
        self.id = id


class DamagedFileError(NurseryGuardError):
    """A file that cannot be read or understood. It is left as it is."""

    def __init__(self, path: Path, cause: Exception) -> None:
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
        super().__init__(printable(f"{path}: {reason}"))
        self.path = path
