"""What the store raises, apart from the OSError of a machine that failed."""

import errno
from pathlib import Path

from nursery_guard import NurseryGuardError
from nursery_guard._util.text import printable

_OF_ONE_FILE = {errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.EINVAL, errno.EFBIG}


class InvalidNameError(NurseryGuardError, ValueError):
    """An id, project or session that cannot safely name a file. Nothing was opened."""


class UnknownDelegationError(NurseryGuardError, LookupError):
    """No delegation has this id.

    Attributes:
        id: The id that was looked up.
    """

    def __init__(self, id: str) -> None:
        super().__init__(f"there is no delegation with the id {id}")
        self.id = id


class DamagedFileError(NurseryGuardError):
    """A file cannot be understood, or may not be read. It is left as it is.

    A failure of the machine, such as running out of file descriptors, is an `OSError` instead.

    Attributes:
        path: The file.
    """

    def __init__(self, path: Path, cause: Exception) -> None:
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
        super().__init__(printable(f"{path}: {reason}"))
        self.path = path


def as_damage(path: Path, error: Exception) -> DamagedFileError:
    """Raises the error itself if it says nothing about the file, as when descriptors run out."""
    if isinstance(error, OSError) and error.errno not in _OF_ONE_FILE:
        raise error
    return DamagedFileError(path, error)
