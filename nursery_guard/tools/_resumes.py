"""The limit on a tree's resumes. They pass no other, so without it a model could go on for ever."""

from collections.abc import Iterator

import attrs

from nursery_guard import Session, SessionLocal
from nursery_guard._util.interrupts import protected_contextmanager
from nursery_guard.tools._tool import ToolError


@attrs.define
class _Count:
    epoch: int
    resumes: int = 0


_count = SessionLocal[_Count]("resumes")


@protected_contextmanager
def counted_resume(session: Session, most: int | None) -> Iterator[None]:
    """Count a resume that the block admits, or refuse it.

    It counts from the start of the block, so that parallel calls cannot share the last place.
    """
    root = session.root
    epoch = root.statistics().epoch
    count = _count.get(root, None)
    if count is None or count.epoch != epoch:
        count = _Count(epoch)
        _count.set(root, count)
    if most is not None and count.resumes >= most:
        raise ToolError(
            f"Resume limit reached: tasks have been continued {count.resumes} of {most} times in "
            "the whole tree. Waiting will not help. Finish with what you have, or do the "
            "remaining work yourself."
        )
    count.resumes += 1
    try:
        yield
    except BaseException:
        count.resumes -= 1
        raise
