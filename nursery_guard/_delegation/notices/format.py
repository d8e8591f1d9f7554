"""The one writer and the one reader of `<task-notification>` blocks."""

import re
import sys
from typing import Any

import attrs

from nursery_guard import NurseryGuardError
from nursery_guard._util.checks import check_type

MAX_CHARACTERS = 20_000_000
_OPEN, _CLOSE = "<task-notification>", "</task-notification>"
_ENDS = {"completed", "failed", "stopped", "timeout", "complete", "error", "cancelled", "killed"}


class NoticeError(NurseryGuardError):
    """The text is too large to search for notices."""


@attrs.frozen(kw_only=True)
class Notice:
    """One piece of news for a model. `str()` writes it as a `<task-notification>` block.

    Each field that is not None becomes a tag, except `artifact`. Values are escaped as in XML, so
    no text can close a tag or forge a notice.
    """

    type: str | None = None
    """None for the end of a task. Or else "all-complete", "message" or "undelivered"."""
    task_id: str | None = None
    """The id by which the reader knows the task."""
    status: str | None = None
    """How it ended. The library writes "completed", "failed", "stopped" and "timeout"."""
    summary: str | None = None
    """The result in one line."""
    title: str | None = None
    """A delegation's title."""
    description: str | None = None
    """The job, in the words of whoever started it."""
    error: str | None = None
    """What went wrong, or why an answer was cut short."""
    artifact: str | None = None
    """The path of the file that holds the result.

    `str()` leaves it out, since it differs from run to run and a model has `retrieval`.
    """
    retrieval: str | None = None
    """The tool call that gets the whole result."""
    remaining: int | None = None
    """How many tasks were still open."""
    message: str | None = None
    """What the parent sent. If it is undelivered, its first words."""
    partial: str | None = None
    """The end of the work so far, of a task whose call was cancelled."""

    @property
    def ended(self) -> bool:
        """Whether it reports the end of a task.

        Other tools' statuses count too: "complete", "error", "cancelled" and "killed".
        """
        return self.task_id is not None and (self.status or "").lower() in _ENDS

    def __str__(self) -> str:
        values = {tag: getattr(self, name) for tag, name in _FIELDS.items() if tag != "artifact"}
        lines = [f"<{tag}>{_escape(str(v))}</{tag}>" for tag, v in values.items() if v is not None]
        return "\n".join([_OPEN, *lines, _CLOSE])


_FIELDS = {name.replace("_", "-"): name for name in attrs.fields_dict(Notice)}
_TAG = re.compile(f"<(/?)({'|'.join(_FIELDS)})>")
_NAMED = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_UNNAMED = {entity: char for char, entity in _NAMED.items()} | {"&quot;": '"', "&apos;": "'"}
# White space at either end is escaped too, since the reader trims values.
_UNSAFE = re.compile(r"[&<>\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]|\A\s|\s\Z")
_ENTITY = re.compile(r"&(?:[a-z]{2,4}|#([0-9]{1,7})|#x([0-9a-fA-F]{1,6}));")


def _escape(value: str) -> str:
    return _UNSAFE.sub(lambda match: _NAMED.get(match[0]) or f"&#{ord(match[0])};", value)


def _unescape(match: re.Match[str]) -> str:
    if not match.lastindex:
        return _UNNAMED.get(match[0], match[0])
    code = int(match[1]) if match[1] else int(match[2], 16)
    return chr(code) if code <= sys.maxunicode else match[0]


def parse_notices(text: str) -> list[Notice]:
    """Find every whole notice in a text that may hold other words too.

    Tags that are not known are skipped, and so is a block with neither a task id nor a type.

    Raises:
        NoticeError: The text has more than 20 million characters.
    """
    check_type("text", text, str)
    if len(text) > MAX_CHARACTERS:
        raise NoticeError(f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")
    blocks = (block.partition(_CLOSE) for block in text.split(_OPEN)[1:])
    found = (_fields(body) for body, closed, _ in blocks if closed)
    return [Notice(**fields) for fields in found if "task_id" in fields or "type" in fields]


def _fields(body: str) -> dict[str, Any]:
    """Tags inside a value are its text, and the first of two values stands."""
    fields: dict[str, Any] = {}
    opened = None
    for tag in _TAG.finditer(body):
        if opened is None:
            opened = None if tag[1] else tag
        elif tag[1] and tag[2] == opened[2]:
            value = body[opened.end() : tag.start()].strip().replace("\r\n", "\n")
            fields.setdefault(_FIELDS[tag[2]], _ENTITY.sub(_unescape, value))
            opened = None
    remaining = fields.pop("remaining", "")
    if re.fullmatch("[0-9]{1,18}", remaining):
        fields["remaining"] = int(remaining)
    return fields
