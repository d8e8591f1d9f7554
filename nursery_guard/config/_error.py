"""The error of every setting that cannot be used."""

from collections.abc import Iterable

from nursery_guard import NurseryGuardError


class ConfigError(NurseryGuardError):
    """Settings cannot be used.

    Attributes:
        faults: A line for each fault, with the file, the line or key, and the cause.
    """

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = tuple(faults)
        super().__init__("\n".join(self.faults))
