"""The status line. It is kept in a file, which a client can show without starting Python."""

from contextlib import suppress
from pathlib import Path

import trio

from nursery_guard._programs.guard.client import Client
from nursery_guard._util.amounts import short_dollars
from nursery_guard._util.status import shown_limit
from nursery_guard.events import Event, Requested


async def keep_status_in(file: Path, client: Client) -> None:
    """Rewrite the file whenever the line changes, until cancelled."""
    changed, has_unpriced, shown = trio.Event(), False, ""

    def note(event: Event) -> None:
        nonlocal has_unpriced
        has_unpriced |= isinstance(event, Requested) and event.unpriced
        changed.set()

    with client.mirror.session.root.observe(note):
        while True:
            if (line := _line(client, has_unpriced)) != shown:
                shown = line
                _replace(file, line)
            await changed.wait()
            changed = trio.Event()


def _line(client: Client, has_unpriced: bool) -> str:
    session = client.mirror.session
    counts, limits, budget = session.statistics(), session.limits, session.budget
    money = short_dollars(counts.subtree.usd)
    if has_unpriced:
        money = f"{money}+?" if counts.subtree.usd else "$?"
    if budget is not None and budget.usd is not None:
        money += f"/{short_dollars(budget.usd)}"
    if client.has_subscription:
        money += " at list prices"
    return (
        f"agents {counts.live}/{shown_limit(limits.live)} · "
        f"monitors {counts.monitors}/{shown_limit(limits.monitors)} · {money}"
    )


def _replace(file: Path, text: str) -> None:
    with suppress(OSError):  # a full disk must not end the person's work
        draft = file.with_suffix(".new")
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
