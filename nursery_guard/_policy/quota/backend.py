"""What every kind of store does, and the faults that they share."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import cattrs

from nursery_guard import NurseryGuardError
from nursery_guard._policy.quota.rules import FORMAT, ProcessReport, QuotaState, Verdict

Apply = Callable[[ProcessReport], Awaitable[tuple[QuotaState, Verdict]]]
"""Runs the rules on the stored state, as one atomic step."""

PATIENCE = 5
"""The seconds after which a store that has not answered counts as lost."""

_converter = cattrs.Converter(detailed_validation=False)


class QuotaError(NurseryGuardError):
    """A quota's store cannot be used, or the processes that share it disagree on the settings.

    The message names the store and the cause. It never holds a password.
    """


class StoreLost(QuotaError):
    """The store is out of reach, and may come back."""


class StoreLocked(StoreLost):
    """Another process held the store's lock for the moment that we waited. Nothing was changed."""


class Backend(Protocol):
    label: str
    """Names the store in messages, without its password."""

    def connect(self, name: str) -> AbstractAsyncContextManager[Apply]:
        """Open the quota of this name. It is created by the first message."""

    async def read(self) -> dict[str, QuotaState]:
        """Every quota in the store by name, as of now. Creates and changes nothing."""


def check_format(label: str, version: object) -> None:
    if str(version) != str(FORMAT):
        raise QuotaError(
            f"the quota store {label} has format version {version}, and this nursery_guard knows "
            f"only version {FORMAT}. Upgrade nursery_guard."
        )


def parse_state(label: str, text: str) -> QuotaState:
    try:
        return _converter.structure(json.loads(text), QuotaState)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise QuotaError(f"the quota store {label} is damaged: {error!r}") from None
