"""Plans in Markdown, whose tasks and decisions cite the research behind them."""

from nursery_guard._delegation.plan.findings import PlanError
from nursery_guard._delegation.plan.model import Decision, Phase, Plan, Task
from nursery_guard._delegation.plan.parse import parse_plan, read_plan, save_plan
from nursery_guard._util.exports import publish

__all__ = ["Decision", "Phase", "Plan", "PlanError", "Task", "parse_plan", "read_plan", "save_plan"]

publish(__name__)
