"""Joining the pieces in which a server streams fields that we know nothing about."""

from collections.abc import Callable
from typing import Any

_LABELS = {"type", "id", "format", "name"}
"""Texts that come again in each piece. Any other text comes a part at a time."""
_DEEPEST = 20


def kept_size(value: object, depth: int = 0) -> int:
    """About how many characters it takes to keep. Raises TypeError unless it is plain JSON."""
    if depth > _DEEPEST:
        raise TypeError
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        # Keys come again in each piece, so short ones would use up a long reply's allowance.
        return sum(1 + len(key) // 32 + kept_size(item, depth + 1) for key, item in value.items())
    if isinstance(value, list):
        return sum(1 + kept_size(item, depth + 1) for item in value)
    if isinstance(value, int | float | None):
        return 0
    raise TypeError


def join_fields(pieces: list[dict[str, Any]], clean: Callable[[str], str]) -> dict[str, Any]:
    """One dict from the pieces of it, with each whole text passed through `clean`."""
    by_key: dict[str, list[Any]] = {}
    for piece in pieces:
        for key, value in piece.items():
            if value is not None:
                by_key.setdefault(key, []).append(value)
    return {
        clean(key): _join(values[-1:] if key in _LABELS else values, clean)
        for key, values in by_key.items()
    }


def join_items(items: list[Any], clean: Callable[[str], str]) -> list[Any]:
    """A list from the pieces of its items."""
    groups: list[list[Any]] = []
    for item in items:
        if groups and _continues(groups[-1][0], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return [_join(group, clean) for group in groups]


def _join(values: list[Any], clean: Callable[[str], str]) -> Any:
    last = values[-1]
    alike = [value for value in values if type(value) is type(last)]
    if isinstance(last, str):
        return clean("".join(alike))
    if isinstance(last, dict):
        return join_fields(alike, clean)
    if isinstance(last, list):
        return join_items([item for value in alike for item in value], clean)
    return last


def _continues(first: object, item: object) -> bool:
    """Only prose is streamed a part at a time. Anything else, such as a sealed block, is whole."""
    if not (isinstance(first, dict) and isinstance(item, dict)):
        return False
    if any(first.get(key) != item.get(key) for key in ("index", "type")):
        return False
    if first.get("id") and item.get("id") and first["id"] != item["id"]:
        return False
    return any(key in first for key in ("text", "thinking", "summary"))
