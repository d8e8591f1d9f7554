"""The ways from asyncio into trio, which are behind `nursery_guard.aio`."""

from nursery_guard._places.aio.ways_in import enter, open_session, run

__all__ = ["enter", "open_session", "run"]
