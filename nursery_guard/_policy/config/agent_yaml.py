"""The YAML at the top of an agent's Markdown file, read as loosely as the tools that write it."""

import re
from collections import Counter
from typing import Any

import yaml

from nursery_guard._policy.config.restrictions import is_known_restriction, is_restriction
from nursery_guard._policy.config.syntax import MAX_NESTING
from nursery_guard._util.front_matter import front_matter_end

MAX_LENGTH = 50_000
"""Characters of front matter."""

_KEY = re.compile(r"""^["']?([A-Za-z_][\w-]*+)["']?[ \t]*+:""", re.MULTILINE)
_NEARLY_A_KEY = re.compile(
    r"^[ \t*-]*+([A-Za-z][\w -]{0,20}+)[:=\N{FULLWIDTH COLON}]", re.MULTILINE
)
_EXAMPLE = re.compile(r"<example>(?:(?!</?example>).)*+</example>", re.DOTALL)
_WORD_IN_PROSE = re.compile(r"[A-Z][a-z]*+|user|assistant|commentary|context|examples?|https?")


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


def read_front_matter(text: str) -> tuple[dict[str, Any] | None, str]:
    """The front matter's keys, or None if there is none, and the body. Raises ValueError."""
    lines = text.lstrip().split("\n")
    end = front_matter_end(lines)
    if end is None:
        return None, text
    front, body = "\n".join([*lines[1:end], ""]), "\n".join(lines[end + 1 :])
    if len(front) > MAX_LENGTH:
        raise ValueError(f"the front matter is longer than the limit of {MAX_LENGTH:,} characters")
    # YAML takes neither as an indent, and a restriction that lost its indent would be skipped.
    front = front.replace("\t", "    ").replace("\N{NO-BREAK SPACE}", " ")
    front = "\n".join(line.rstrip() for line in front.split("\n"))
    starts = _key_starts(front)
    for key, count in Counter(start[1] for start in starts).items():
        if count > 1 and is_restriction(key):  # YAML would keep only the last
            raise ValueError(f"{key[:40]}: is written more than once; keep one")
    try:
        keys = _as_yaml(front) or _key_by_key(front, starts)
    except _TooDeep:
        raise ValueError(f"the front matter is nested more than {MAX_NESTING} deep") from None
    # A rule inside a description ends the front matter before its real end.
    before_next_rule, rule, _ = body.partition("\n---")
    if rule and "```" not in before_next_rule and not before_next_rule.lstrip().startswith("#"):
        keys |= stray_restrictions(before_next_rule)
    return keys, body


def stray_restrictions(text: str) -> dict[str, str]:
    """The restrictions in text that is not read as keys, each as a key that is not understood."""
    written = (line[1].strip() for line in _NEARLY_A_KEY.finditer(_without_examples(text)))
    return {f"{key} (not written as a key)": "" for key in written if is_known_restriction(key)}


def _without_examples(text: str) -> str:
    return _EXAMPLE.sub(lambda example: " " * len(example[0]), text)


def _as_yaml(text: str) -> dict[str, Any] | None:
    try:
        document = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two are from bad escapes
        return None
    return document if isinstance(document, dict) else None


def _key_starts(front: str) -> list[re.Match[str]]:
    """A line such as `user: Fix the menu` in a description only looks like a key."""
    starts: list[re.Match[str]] = []
    for start in _KEY.finditer(_without_examples(front)):
        is_prose = _WORD_IN_PROSE.fullmatch(start[1]) and not is_restriction(start[1])
        if not (is_prose and starts and starts[-1][1] == "description"):
            starts.append(start)
    return starts


def _key_by_key(front: str, starts: list[re.Match[str]]) -> dict[str, Any]:
    """Claude Code itself writes descriptions that are not YAML. Such a value is taken as text."""
    first, *ends = [*(start.start() for start in starts), len(front)]
    before = front[:first].split("\n")
    if any(line.strip() and not line.lstrip().startswith("#") for line in before):
        raise ValueError('the front matter must be "key: value" lines, with no indent before a key')
    keys: dict[str, Any] = {}
    for start, end in zip(starts, ends, strict=True):
        key, value = start[1], front[start.end() : end]
        parsed = _as_yaml(f"{key}: {value}") or {}
        if list(parsed) == [key]:
            keys |= parsed
        else:
            keys[key] = _unquoted(value.strip())
            keys |= stray_restrictions(value.partition("\n")[2])
    return keys


def _unquoted(text: str) -> str:
    text = re.sub(r"\A[|>][+-]?\n\s*+", "", text)
    is_quoted = text.startswith(('"', "'")) and text.endswith(text[0])
    return text[1:-1] if is_quoted else text
