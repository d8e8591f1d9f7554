"""The one plan that a root session keeps in its store."""

from nursery_guard._delegation.plan.model import Plan
from nursery_guard._delegation.plan.parse import parse_plan
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected
from nursery_guard.store import Store


@protected
async def save_plan(store: Store, text: str) -> Plan:
    """Check a plan and its citations, and then replace the session's plan with it.

    A cancel waits for the write, so the store has either the old plan or the new one, whole.

    Args:
        store: The session's store. Each citation must name a delegation in it.
        text: The plan, in Markdown.

    Returns:
        The plan that was saved.

    Raises:
        PlanError: The plan is not valid. The old plan stays.
        OSError: The disk refused the write.
    """
    check_type("store", store, Store)

    def save() -> Plan:
        plan = parse_plan(text, store)
        store.write_plan(text)
        return plan

    return await run_blocking(save)


@protected
async def read_plan(store: Store) -> Plan | None:
    """Read the session's plan. Its citations are not checked again.

    Args:
        store: The session's store.

    Returns:
        The plan, or None if none was saved.

    Raises:
        PlanError: The file was edited into a plan that is not valid.
        DamagedFileError: The file is not text.
        OSError: The machine failed, as when it is out of file descriptors.
    """
    check_type("store", store, Store)

    def read() -> Plan | None:
        text = store.read_plan()
        return None if text is None else parse_plan(text)

    return await run_blocking(read)
