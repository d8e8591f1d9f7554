from datetime import UTC, datetime
from pathlib import Path

from nursery_guard.store import Delegation

SAMPLE = Path(__file__).with_name("plan.md").read_text(encoding="utf-8")


def edited(old, new):
    assert old in SAMPLE
    return SAMPLE.replace(old, new)


def cite(store):
    """Put the delegation that the sample cites in a store."""
    store.create(
        Delegation(
            id="calm-teal-heron",
            title="Caches",
            description="",
            agent="researcher",
            status="complete",
            session="child",
            started=datetime(2026, 3, 4, tzinfo=UTC),
        )
    )
    return store
