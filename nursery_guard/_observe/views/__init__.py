"""Turning events into something for a person to read."""

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.journaled import add_conversations
from nursery_guard._observe.views.report import report_lines, summary_lines
from nursery_guard._observe.views.screen import REDRAW_EVERY, Screen
from nursery_guard._observe.views.summary import as_data
from nursery_guard._observe.views.timeline import render
from nursery_guard._observe.views.traced_trees import TracedTrees
from nursery_guard._observe.views.tree_drawing import tree_lines
from nursery_guard._observe.views.words import duration, spending

__all__ = [
    "REDRAW_EVERY",
    "History",
    "Screen",
    "TracedTrees",
    "add_conversations",
    "as_data",
    "duration",
    "render",
    "report_lines",
    "spending",
    "summary_lines",
    "tree_lines",
]
