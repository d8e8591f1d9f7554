"""Results too long to show at once, which a session can read by an id.

Only that session can, since others may lack the access to the tool that gave them.
"""

from collections import OrderedDict

import attrs

from nursery_guard import Session, SessionLocal
from nursery_guard._util.ids import digest, ids_from

MOST_CHARACTERS = 20_000_000
"""For each session. Beyond it the oldest texts are forgotten, but never the newest."""


@attrs.define
class _Shelf:
    texts: OrderedDict[str, str] = attrs.Factory(OrderedDict)
    characters: int = 0


_shelf = SessionLocal[_Shelf]("long results", factory=lambda session: _Shelf())


def keep(session: Session, text: str) -> str:
    """Return the id by which the session can read the text."""
    shelf = _shelf.get(session)
    shelf.characters += len(text)
    while shelf.texts and shelf.characters > MOST_CHARACTERS:
        _, oldest = shelf.texts.popitem(last=False)
        shelf.characters -= len(oldest)
    id = next(id for id in ids_from(digest(text), "text-") if id not in shelf.texts)
    shelf.texts[id] = text
    return id


def find(session: Session, id: str) -> str | None:
    shelf = _shelf.get(session, None)
    return None if shelf is None else shelf.texts.get(id)
