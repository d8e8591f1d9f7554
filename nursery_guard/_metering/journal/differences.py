"""Saying where a request first differs from the nearest one that a journal holds."""

import json
import os
import sqlite3
from typing import Any

from nursery_guard._metering.journal.identity import Identity, to_json
from nursery_guard._util.keys import Keys

_MOST_COMPARED = 5_000
_CONTEXT = 40
"""Characters shown on each side of a difference."""


def first_difference(database: sqlite3.Connection, identity: Identity) -> str:
    parent, hide = identity.messages.start, Keys().hide
    chain = zip(identity.messages.texts, identity.messages.digests, strict=True)
    for number, (text, digest) in enumerate(chain, 1):
        row = database.execute("SELECT id FROM parts WHERE digest = ?", [digest]).fetchone()
        if row is None:
            query = "SELECT json FROM parts WHERE parent = ? LIMIT ?"
            stored = [each for [each] in database.execute(query, [parent, _MOST_COMPARED])]
            return _compare(f"message {number}", hide(text), stored)
        [parent] = row

    query = "SELECT DISTINCT fields FROM requests WHERE messages = ? LIMIT 100"
    candidates = [dict(read_chain(database, last)) for [last] in database.execute(query, [parent])]
    if not candidates:
        return "The stored requests that begin with its messages all have more."
    ours = dict(json.loads(hide(text)) for text in identity.fields.texts)

    def differing(theirs: dict[str, object]) -> list[str]:
        names = ours.keys() | theirs.keys()
        return sorted(name for name in names if _shown(ours, name) != _shown(theirs, name))

    nearest = min(candidates, key=lambda theirs: len(differing(theirs)))
    if not differing(nearest):
        query = "SELECT 1 FROM requests WHERE digest = ? AND length(reply) = 0"
        if database.execute(query, [identity.digest]).fetchone():
            return "Its reply was cut short to fit a budget, and so was not stored."
        return "Each stored reply is used once in a run, and none is left for this request."
    name = differing(nearest)[0]
    return _compare(f"the field {name!r}", _shown(ours, name), [_shown(nearest, name)])


def read_chain(database: sqlite3.Connection, last: int) -> list[Any]:
    """The parsed parts of a chain, from its first to `last`."""
    parts = []
    while last > 0:
        query = "SELECT parent, json FROM parts WHERE id = ? AND parent < id"
        last, text = database.execute(query, [last]).fetchone()
        parts.append(json.loads(text))
    return parts[::-1]


def _shown(fields: dict[str, object], name: str) -> str:
    return to_json(fields[name]) if name in fields else "(not given)"


def _compare(what: str, ours: str, stored: list[str]) -> str:
    if not stored:
        return f"No stored request goes as far as its {what}: {_around(ours, _CONTEXT)}"
    shared = (os.path.commonprefix([ours, each]) for each in stored)  # noqa: RUF071 (no paths)
    at, nearest = max(zip(map(len, shared), stored, strict=True))
    return (
        f"It first differs from the nearest stored request in {what}.\n"
        f"  stored: {_around(nearest, at)}\n"
        f"  now:    {_around(ours, at)}"
    )


def _around(text: str, at: int) -> str:
    start, end = max(0, at - _CONTEXT), at + _CONTEXT
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
