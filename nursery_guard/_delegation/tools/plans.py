"""The tools for the plan. Their docstrings are what a model reads."""

import re

import attrs

from nursery_guard import Session
from nursery_guard._delegation.tools.tool import Tool, ToolError
from nursery_guard._util.interrupts import protected
from nursery_guard.plan import PlanError, read_plan, save_plan
from nursery_guard.store import Store


@protected
@attrs.frozen
class PlanTools:
    store: Store

    def tools(self) -> list[Tool]:
        return [Tool(self.plan_save, access={"write"}), Tool(self.plan_read, access=())]

    async def plan_save(self, session: Session, content: str) -> str:
        """Check a plan, and save it in place of the last one. It is Markdown, in this form:

        ---
        status: in-progress (or not-started, complete, blocked)
        phase: 1
        updated: YYYY-MM-DD
        ---
        ## Goal
        One sentence.
        ## Phase 1: Name [IN PROGRESS] (or PENDING, COMPLETE, BLOCKED)
        - [x] 1.1 A task that is done, citing a delegation -> `ref:its-own-id`
        - [ ] 1.2 The next task <- CURRENT
        """
        try:
            plan = await save_plan(self.store, content)
        except PlanError as error:
            raise ToolError(f"Nothing was saved. Fix these and call again.\n{error}") from None
        return "\n".join([f"Saved the plan, with {len(plan.tasks)} tasks.", *plan.warnings])

    async def plan_read(self, session: Session) -> str:
        """Get the saved plan."""
        plan = await read_plan(self.store)
        if plan is None:
            return "No plan has been saved."
        # A subagent may have written it. Escaping more would spoil markers such as <- CURRENT.
        return re.sub(r"<(?=/?task)", "&lt;", plan.text, flags=re.IGNORECASE)
