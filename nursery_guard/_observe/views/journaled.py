"""Giving the rows of a trace the conversations that a journal holds."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from nursery_guard._metering import Transcriber, with_content
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import RunRow
from nursery_guard.events import Requested, Said
from nursery_guard.journal import Entry


class _Turn(NamedTuple):
    """A request in a trace, and its place in its row's transcript."""

    tree: History
    row: RunRow
    place: int
    request: Requested


def add_conversations(trees: Iterable[History], entries: Iterable[Entry]) -> bool:
    """Returns False if the trace has requests without content, and none is in the journal."""
    rows = {row: tree for tree in trees for row in tree.rows() if not row.has_content}
    # A replayed request names its entry, and a paid one is known by its session. The size must
    # agree too, or another journal would lend its words to this trace.
    wanted: defaultdict[tuple[object, int], deque[_Turn]] = defaultdict(deque)
    for row, tree in rows.items():
        for place, request in enumerate(row.transcript):
            if isinstance(request, Requested) and request.error is None:
                whose = request.journal_entry or (row.id, row.run, request.model)
                size = request.input_tokens + request.output_tokens
                wanted[whose, size].append(_Turn(tree, row, place, request))

    transcribers: defaultdict[tuple[History, str], Transcriber] = defaultdict(Transcriber)
    found: dict[tuple[RunRow, int], list[Said | Requested]] = {}
    for entry in entries:
        matches = list(wanted.get((entry.number, entry.usage.tokens), ()))
        if paid := wanted.get(((entry.session, entry.run, entry.model), entry.usage.tokens)):
            matches.append(paid.popleft())
        for tree, row, place, request in matches:
            body = entry.fields | {"messages": entry.messages}
            parts = transcribers[tree, row.id].take(row.run, body, entry.reply, entry.calls)
            found[row, place] = with_content(request, *parts)

    for row in rows:
        turns = (found.get((row, place), [each]) for place, each in enumerate(row.transcript))
        row.transcript = [event for turn in turns for event in turn]
    return bool(found) or not wanted
