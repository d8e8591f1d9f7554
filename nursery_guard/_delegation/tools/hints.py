"""What each tool does to the world, as MCP's annotations. A client decides by them what to ask."""

from nursery_guard._delegation.tools.tool import Tool


def _changes(*, destroys: bool, idempotent: bool, open_world: bool) -> dict[str, bool]:
    return {
        "readOnlyHint": False,
        "destructiveHint": destroys,
        "idempotentHint": idempotent,
        "openWorldHint": open_world,
    }


def _reads(*, open_world: bool) -> dict[str, bool]:
    hints = _changes(destroys=False, idempotent=True, open_world=open_world)
    return hints | {"readOnlyHint": True}


def hints_for_ours(name: str, *, starts_writers: bool) -> dict[str, bool]:
    """`starts_writers` is whether the session could start an agent that changes things."""
    # Setting an agent to work is never read-only: it spends money, on a model somewhere else.
    match name:
        case "task" | "task_send":
            return _changes(destroys=starts_writers, idempotent=False, open_world=True)
        case "delegate" | "monitor":
            return _changes(destroys=False, idempotent=False, open_world=True)
        case "task_stop" | "plan_save":
            return _changes(destroys=True, idempotent=True, open_world=False)
        case "task_wait" | "delegation_read" | "delegation_list" | "plan_read":
            return _reads(open_world=False)
    raise KeyError(name)


def hints_for_hosts(tool: Tool) -> dict[str, bool]:
    open_world = not tool.access.isdisjoint({"network", "shell"})
    if tool.access.isdisjoint({"write", "shell"}):
        return _reads(open_world=open_world)
    return _changes(destroys=True, idempotent=False, open_world=open_world)
