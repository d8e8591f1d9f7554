"""The results that a last turn must bring along, since the model can no longer ask for them."""

from collections.abc import Callable, Iterable

from nursery_guard import Session
from nursery_guard._util.interrupts import protected
from nursery_guard.notices import Notice
from nursery_guard.tools import ToolResult, Toolset

MOST_RESULTS = 10


@protected
class Unread:
    """The tasks whose ends the model has been told of, and whose results it has not read."""

    def __init__(self) -> None:
        self._ids: list[str] = []

    def note_notices(self, notices: Iterable[Notice]) -> None:
        self._ids += [notice.task_id for notice in notices if notice.task_id and notice.ended]

    def note_result(self, result: ToolResult) -> None:
        if result.state != "running":
            self._ids = [id for id in self._ids if id != result.task_id]

    async def read_out(
        self, session: Session, toolset: Toolset, tell: Callable[[str], None]
    ) -> None:
        """Tell the latest results, each as soon as it is read, so that a cancel loses none."""
        for id in self._ids[-MOST_RESULTS:]:
            result = await toolset.call(session, "task_wait", {"task_id": id, "timeout": 0})
            if result.task_id is None:
                result = await toolset.call(session, "delegation_read", {"id": id})
            if result.task_id is not None:  # else this toolset has neither tool
                tell(result.text)
        self._ids = []
