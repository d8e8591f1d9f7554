"""Giving the rows of a trace the conversations that a journal holds."""

from collections import defaultdict, deque
from collections.abc import Iterable

from nursery_guard._metering import Transcriber, with_content
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.rows import RunRow
from nursery_guard.events import Requested, Said
from nursery_guard.journal import Entry


def add_conversations(trees: Iterable[History], entries: Iterable[Entry]) -> bool:
    """Returns False if the trace has requests without content, and none is in the journal."""
    rows = [row for tree in trees for row in tree.rows() if not row.has_content]
    # A replayed request names its entry. Another is known by its session and its size.
    wanted: defaultdict[object, deque[tuple[RunRow, int, Requested]]] = defaultdict(deque)
    for row in rows:
        for place, request in enumerate(row.transcript):
            if isinstance(request, Requested) and request.error is None:
                size = request.input_tokens + request.output_tokens
                key = request.journal_entry or (row.id, row.run, request.model, size)
                wanted[key].append((row, place, request))

    transcribers: defaultdict[tuple[RunRow | None, str], Transcriber] = defaultdict(Transcriber)
    found: dict[tuple[RunRow, int], list[Said | Requested]] = {}
    for entry in entries:
        paid = wanted.get((entry.session, entry.run, entry.model, entry.usage.tokens))
        matches = [*wanted.get(entry.number, ()), *([paid.popleft()] if paid else ())]
        for row, place, request in matches:
            body = entry.fields | {"messages": entry.messages}
            parts = transcribers[row.parent, row.id].take(row.run, body, entry.reply, entry.calls)
            found[row, place] = with_content(request, *parts)

    for row in rows:
        turns = (found.get((row, place), [each]) for place, each in enumerate(row.transcript))
        row.transcript = [event for turn in turns for event in turn]
    return bool(found) or not wanted
