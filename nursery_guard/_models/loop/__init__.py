"""The code behind `nursery_guard.loop`, and what other wings need of it."""

from nursery_guard._models.loop.routes import Transport

__all__ = ["Transport"]
