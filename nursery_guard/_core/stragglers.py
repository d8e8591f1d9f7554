"""Naming the code that holds up an abort."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from trio.lowlevel import Task

from nursery_guard._util.logs import logger
from nursery_guard.events import SlowToStop

if TYPE_CHECKING:
    from nursery_guard._core.run import Run
    from nursery_guard._core.session import Session


def report_stragglers(top: Run, current: ContextVar[Session | None]) -> None:
    """Name, once each, the runs in this subtree whose own code is still going."""
    runs = [top]
    for run in runs:
        runs.extend(run.children)
        has_own_task = run.tasks > len(run.children)
        held_up_by_a_child = run.waits and run.children
        if run.nursery is None or run.named_as_slow or not has_own_task or held_up_by_a_child:
            continue
        run.name_as_slow()
        stack = "\n".join(_stacks(run.nursery.parent_task, run, current))
        logger.warning("%s is still running long after it was told to stop:\n%s", run, stack)
        if run.tree.observers:
            run.tree.emit(SlowToStop(session_id=run.id, run=run.number, name=run.name, stack=stack))


def _stacks(task: Task, run: Run, current: ContextVar[Session | None]) -> Iterator[str]:
    frames = traceback.StackSummary.extract(task.iter_await_frames())
    yield f"Task {task.name}:\n{''.join(frames.format())}"
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            session = child.context.get(current)
            if session is not None and session._run is run:
                yield from _stacks(child, run, current)
