"""The one plan that a root session keeps in its store."""

import trio

from nursery_guard._util.checks import check_type
from nursery_guard.plan._model import Plan
from nursery_guard.plan._parse import parse_plan
from nursery_guard.store import Store


async def save_plan(store: Store, text: str) -> Plan:
    """Check a plan and its citations, then store it. A `PlanError` leaves the old plan in place."""
    check_type("store", store, Store)

    def save() -> Plan:
        plan = parse_plan(text, store)
        store.write_plan(text)
        return plan

    return await trio.to_thread.run_sync(save)


async def read_plan(store: Store) -> Plan | None:
    """The stored plan, or None if there is none. Its citations are not checked again."""
    check_type("store", store, Store)

    def read() -> Plan | None:
        text = store.read_plan()
        return None if text is None else parse_plan(text)

    return await trio.to_thread.run_sync(read)
