"""The error of every setting that cannot be used."""

from collections.abc import Iterable

from nursery_guard import NurseryGuardError


class ConfigError(NurseryGuardError):
    """Settings cannot be used. Each of `faults` is one line: file, line or key, and cause."""

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = tuple(faults)
        super().__init__("\n".join(self.faults))
