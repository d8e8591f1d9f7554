"""Turning events into something for a person to read."""

from nursery_guard._observe.views.chain import critical_chain
from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.journaled import add_conversations
from nursery_guard._observe.views.report import chain_lines, comparison_lines, summary_lines
from nursery_guard._observe.views.screen import REDRAW_EVERY, Screen
from nursery_guard._observe.views.summary import as_data
from nursery_guard._observe.views.timeline import render
from nursery_guard._observe.views.traced_trees import TracedTrees, has_ended
from nursery_guard._observe.views.tree_drawing import tree_lines
from nursery_guard._observe.views.words import dollars, duration, spending

__all__ = [
    "REDRAW_EVERY",
    "History",
    "Screen",
    "TracedTrees",
    "add_conversations",
    "as_data",
    "chain_lines",
    "comparison_lines",
    "critical_chain",
    "dollars",
    "duration",
    "has_ended",
    "render",
    "spending",
    "summary_lines",
    "tree_lines",
]
