"""Plans in Markdown, whose tasks and decisions cite the research behind them."""

from nursery_guard._util.exports import publish
from nursery_guard.plan._findings import PlanError
from nursery_guard.plan._model import Decision, Phase, Plan, Task
from nursery_guard.plan._parse import parse_plan
from nursery_guard.plan._saving import read_plan, save_plan

__all__ = ["Decision", "Phase", "Plan", "PlanError", "Task", "parse_plan", "read_plan", "save_plan"]

publish(__name__)
