"""The bytes of a delegation's file. Whatever cannot be parsed raises ValueError with the cause."""

import codecs
import contextlib
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import BinaryIO, NamedTuple, TypeVar

from nursery_guard._delegation.store.delegation import Delegation, Status
from nursery_guard._util import files
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import one_line

T = TypeVar("T")

VERSION = 1
_HEAD = 8192  # bytes, which hold any header that `render` writes
_HEADER_LIMIT = 100_000  # characters
_VERSION_KEY = "Format-Version"
_FIELD = re.compile(r"\*\*([\w -]+):\*\*(.*)")
_BLANK_LINE = re.compile(r"\A[ \t]*\r?\n")
_RULE = "\n\n---\n\n"
# A description is the only text that starts a line, so only it could pass for markup.
_ESCAPED = ("**", "---", "#", "\\")


def encode(text: str) -> bytes:
    data = Keys().hide(text).encode("utf-8", "surrogatepass")
    if files.encoding_of(data) == "utf-8":
        return data
    return codecs.BOM_UTF8 + data  # the text's own start would pass for another encoding's


def decode(data: bytes) -> str:
    return files.decode(data, "surrogatepass")


def render(delegation: Delegation, body: str) -> bytes:
    keys = Keys()
    hide = keys.hide
    body = keys.hide_in_unfinished(body) if delegation.partial else hide(body)
    data = body.encode("utf-8", "surrogatepass")
    description = one_line(hide(delegation.description), 150)
    if description.startswith(_ESCAPED):
        description = "\\" + one_line(description, 149)
    fields = {
        "ID": delegation.id,
        "Agent": one_line(hide(delegation.agent), 200),
        "Status": delegation.status,
        "Session": one_line(hide(delegation.session), 200),
        "Started": timestamp(delegation.started),
        "Completed": timestamp(delegation.completed) if delegation.completed else "N/A",
        "Partial": "yes" if delegation.partial else None,
        "Error": None if delegation.error is None else one_line(hide(delegation.error), 1000),
        _VERSION_KEY: VERSION,
        "Bytes": len(data),
        "Nonblank-Bytes": _nonblank(data),
    }
    lines = [f"# {one_line(hide(delegation.title), 30)}", "", description, ""]
    lines += [f"**{key}:** {value}" for key, value in fields.items() if value is not None]
    return ("\n".join(lines) + _RULE).encode() + data


def timestamp(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _nonblank(data: bytes) -> int:
    """A length that stays the same when an editor changes line ends or trims spaces."""
    return len(data.translate(None, b" \t\r\n"))


class _Header(NamedTuple):
    delegation: Delegation
    end: int
    size: int | None
    nonblank: int | None


def parse(data: bytes) -> tuple[Delegation, str]:
    text = decode(data).removeprefix("\ufeff")  # a converted file can have a second mark
    # Headers are written with LF. Whatever gave this one other line ends did so to the body too.
    if newline := re.match(r"[^\r\n]*+(\r\n?)", text):
        text = text.replace(newline[1], "\n")
    header = _header(text)
    body = text[header.end :]
    if header.nonblank and _nonblank(body.encode("utf-8", "surrogatepass")) < header.nonblank:
        raise ValueError(
            "the result is shorter than when it was saved; "
            "to read what is left, delete the Nonblank-Bytes line"
        )
    return header.delegation, body


def read_head(file: BinaryIO, size: int) -> Delegation | None:
    """The header from the start of a file of `size` bytes, or None if that takes a full `parse`."""
    head = file.read(_HEAD)
    with contextlib.suppress(ValueError):
        end = head.index(_RULE.encode()) + len(_RULE)
        header = _header(decode(head[:end]))
        if header.size in (None, size - end) and b"\r" not in head[:end]:  # `parse` converts CR
            return header.delegation
    return None


def _header(text: str) -> _Header:
    lines, end = _lines_above_rule(text)
    # The plugin's descriptions can hold anything, so the fields start at the last ID.
    first = max((n for n, line in enumerate(lines) if line.startswith("**ID:**")), default=None)
    if first is None:
        raise ValueError("the header has no **ID:** line")
    title, _, description = "\n".join(lines[:first]).strip().partition("\n")
    if not title.startswith("#"):
        raise ValueError("the file does not start with a title, such as '# Findings'")
    fields = _Fields(lines, first)
    description = description.strip()
    delegation = Delegation(
        id=fields.required("ID", str),
        title=title[1:].strip(),
        description=description.removeprefix("\\") if _VERSION_KEY in fields else description,
        agent=fields.required("Agent", str),
        status=fields.required("Status", _status),
        session=fields.optional("Session", str) or "",  # the plugin's early versions have none
        started=fields.required("Started", _moment),
        completed=fields.optional("Completed", _moment_if_any),
        partial=fields.optional("Partial", _yes) or False,
        error=fields.optional("Error", str),
    )
    sizes = fields.optional("Bytes", _count), fields.optional("Nonblank-Bytes", _count)
    return _Header(delegation, end, *sizes)


def _lines_above_rule(text: str) -> tuple[list[str], int]:
    """The header's lines, stripped, and the index at which the body starts."""
    lines: list[str] = []
    end, in_fields = 0, False
    for raw in text[:_HEADER_LIMIT].split("\n"):
        end += len(raw) + 1
        line = raw.strip()
        if line == "---" and in_fields:  # an earlier rule is part of a description
            blank = _BLANK_LINE.match(text[end : end + _HEADER_LIMIT])
            return lines, end + (blank.end() if blank else 0)
        key, _, value = line.partition(":**")
        in_fields |= key in ("**Started", f"**{_VERSION_KEY}")
        if key == f"**{_VERSION_KEY}" and value.strip() != str(VERSION):
            raise ValueError(
                f"line {len(lines) + 1}: the format version is {one_line(value, 20)!r}, and this "
                f"nursery-guard reads version {VERSION}; a later version needs an upgrade"
            )
        lines.append(line)
    if len(text) > _HEADER_LIMIT:
        raise ValueError(f"no header ends within the limit of {_HEADER_LIMIT:,} characters")
    if not text:
        raise ValueError("the file is empty")
    raise ValueError("there is no whole header, with a **Started:** line and then a '---' line")


class _Fields(dict[str, tuple[int, str]]):
    """The line number and the value of each `**Key:** value` line."""

    def __init__(self, lines: list[str], first: int) -> None:
        for number, line in enumerate(lines[first:], first + 1):
            if field := _FIELD.fullmatch(line):
                if field[1] in self:
                    raise ValueError(f"line {number}: {one_line(field[1], 40)} is given twice")
                self[field[1]] = number, field[2].strip()
            elif line:
                raise ValueError(f"line {number}: expected '**Key:** value' or '---'")

    def required(self, key: str, convert: Callable[[str], T]) -> T:
        if key not in self:
            raise ValueError(f"the header has no **{key}:** line")
        number, value = self[key]
        try:
            return convert(value)
        except ValueError as error:
            raise ValueError(f"line {number}: {key} is {one_line(value, 40)!r}, {error}") from None

    def optional(self, key: str, convert: Callable[[str], T]) -> T | None:
        return self.required(key, convert) if key in self else None


def _status(text: str) -> Status:
    with contextlib.suppress(ValueError):
        return Status(text.lower())
    raise ValueError(f"not one of {', '.join(Status)}")


def _moment(text: str) -> datetime:
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        if moment.tzinfo:
            return moment.astimezone(UTC)
    raise ValueError("not a time such as 2026-03-04T10:15:00.000Z")


def _moment_if_any(text: str) -> datetime | None:
    return None if text.upper() == "N/A" else _moment(text)


def _yes(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise ValueError("not yes or no")
    return text.lower() == "yes"


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("not a count")
    return int(text)
