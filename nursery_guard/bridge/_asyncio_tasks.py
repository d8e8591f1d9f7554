"""What becomes of the tasks that a `to_asyncio` call leaves behind."""

from nursery_guard._crossing.families import Family, Task

PATIENCE = 5.0
"""Seconds between cancels of one task. asyncio delivers each once, so code can swallow it."""


class OwnedFamily(Family):
    """When the first task ends, all the rest are cancelled, as under `asyncio.run`."""

    def is_awaited(self, leftover: Task) -> bool:
        if not leftover.cancelling():  # another cancel now would cut its cleanup short
            leftover.cancel()
        return True
