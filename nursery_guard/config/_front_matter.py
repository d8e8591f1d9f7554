"""The YAML at the top of an agent's Markdown file, read as loosely as the tools that write it."""

import re
from typing import Any

import yaml

from nursery_guard.config._syntax import MAX_NESTING

MAX_LENGTH = 50_000
"""Characters of front matter."""

_OPENING = re.compile(r"\s*+---[ \t]*+(?:ya?ml[ \t]*+)?\n")
_CLOSING = re.compile(r"^---++[ \t]*+$", re.MULTILINE)
_KEY = re.compile(r"""^["']?([A-Za-z_][\w-]*+)["']?[ \t]*+:""", re.MULTILINE)


class _TooDeep(Exception):
    pass


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and dicts, so `name: no` and `model: 4.10` stay as written."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few aliases can stand for gigabytes
            raise yaml.YAMLError
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise _TooDeep
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def split_front_matter(text: str) -> tuple[dict[str, Any] | None, str]:
    """The front matter's keys, or None if there is none, and the body. Raises ValueError."""
    opening = _OPENING.match(text)
    if opening is None:
        return None, text
    closing = _CLOSING.search(text, opening.end())
    if closing is None:
        raise ValueError("the front matter is not closed; end it with a line of ---")
    front = text[opening.end() : closing.start()]
    if len(front) > MAX_LENGTH:
        raise ValueError(f"the front matter is longer than the limit of {MAX_LENGTH:,} characters")
    # YAML takes neither as an indent, and a restriction that lost its indent would be skipped.
    front = front.replace("\t", "    ").replace("\N{NO-BREAK SPACE}", " ")
    front = "\n".join(line.rstrip() for line in front.split("\n"))
    try:
        return _as_yaml(front) or _key_by_key(front), text[closing.end() :]
    except _TooDeep:
        raise ValueError(f"the front matter is nested more than {MAX_NESTING} deep") from None


def _as_yaml(text: str) -> dict[str, Any] | None:
    try:
        document = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two are from bad escapes
        return None
    return document if isinstance(document, dict) else None


def _key_by_key(front: str) -> dict[str, Any]:
    """Claude Code itself writes descriptions that are not YAML. Such a value is taken as text."""
    before, *parts = _KEY.split(front)
    if any(line.strip() and not line.lstrip().startswith("#") for line in before.split("\n")):
        raise ValueError('the front matter must be "key: value" lines, with no indent before a key')
    keys: dict[str, Any] = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        keys |= _as_yaml(f"{key}: {value}") or {key: _unquoted(value.strip())}
    return keys


def _unquoted(text: str) -> str:
    is_quoted = text.startswith(('"', "'")) and text.endswith(text[0])
    return text[1:-1] if is_quoted else text
