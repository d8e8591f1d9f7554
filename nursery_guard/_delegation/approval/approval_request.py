"""The question that a person is asked, and the answers."""

import enum
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import attrs

from nursery_guard._util.text import one_line

# Look-alikes for what would open a tag, a link, a code span or a quotation.
_INERT = str.maketrans({"<": "‹", ">": "›", "[": "⟦", "]": "⟧", "`": "'", '"': "'"})  # noqa: RUF001


class Answer(enum.StrEnum):
    """What an approver returns. Any other text is a denial, and is passed on to the model."""

    ALLOW_ONCE = "Allow once"
    """That one start goes ahead."""
    LIFT = "No limit this session"
    """That limit is off until the root closes, or until `reset`."""
    DENY = "Deny"
    """The start raises `DeniedError`."""


def _shown(text: str) -> str:
    return one_line(text, 300).translate(_INERT)


def _shown_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(one_line(name, 30).translate(_INERT) for name in names)


@attrs.frozen(kw_only=True)
class Request:
    """A request to pass a limit, as an approver gets it.

    It is safe to show. What a model wrote is cut to one line of 300 characters, with control
    characters spelled out, and brackets and quotes swapped for look-alikes.
    """

    kind: Literal["subagent", "monitor"]
    """What the asker wants one more of."""
    gate: str
    """The limit in the way: "breadth", "live" or "monitors"."""
    count: int
    """How many that gate counts now."""
    limit: int
    """How many it allows."""
    task: str = attrs.field(converter=_shown)
    """The job of the new subagent or monitor."""
    reason: str = attrs.field(converter=_shown)
    """Why the asker thinks that it cannot wait."""
    asker_id: str
    """The id of the session that asks."""
    path: tuple[str, ...] = attrs.field(converter=_shown_names)
    """The names from the root down to the asker, so its length is the asker's depth."""

    @property
    def question(self) -> str:
        """Four lines of plain text. Our own facts come before any word of the model's."""
        path = " / ".join(f'"{name}"' for name in self.path)
        return (
            f"A level-{len(self.path)} agent asks for one more {self.kind}. "
            f"The {self.gate} limit is at {self.count} of {self.limit}.\n"
            f"Asker: {path}\n"
            f'Its reason: "{self.reason}"\n'
            f'Its task: "{self.task}"'
        )


Approver = Callable[[Request], Awaitable[str]]
"""An async function that puts a `Request` to the person, for `set_approver`."""
