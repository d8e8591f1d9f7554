"""The error of every setting that cannot be used, and making a setting safe to print."""

import re
from collections.abc import Iterable

from nursery_guard import NurseryGuardError
from nursery_guard._util.keys import Keys, is_secret


def without_secrets(text: str) -> str:
    """Hide the environment's secrets, and each URL that holds a password."""
    text = re.sub(r"://\S++", lambda url: "://…" if is_secret("", url[0]) else url[0], text)
    return Keys().hide(text)


class ConfigError(NurseryGuardError):
    """Settings cannot be used.

    Attributes:
        faults: A line for each fault, with the file, the line or key, and the cause.
    """

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = tuple(map(without_secrets, faults))
        super().__init__("\n".join(self.faults))
