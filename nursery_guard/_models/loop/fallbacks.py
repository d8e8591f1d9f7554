"""A run's models in order: when one fails for good, the conversation goes on with the next."""

from collections.abc import Callable

import attrs

from nursery_guard import Session
from nursery_guard._models.loop.body import ChatRequest
from nursery_guard._models.loop.context import ContextFitter
from nursery_guard._models.loop.conversation import ModelTurn
from nursery_guard._models.loop.loop_errors import ProviderError
from nursery_guard._models.loop.requests import FailedForGood
from nursery_guard._util.logs import logger
from nursery_guard.events import FellBack


@attrs.define
class Models:
    """A run never goes back to an earlier model. The next run starts from the first again."""

    session: Session
    left: list[str]
    """The model in use, and then its fallbacks."""
    open_fitter: Callable[[str, bool], ContextFitter]
    """Takes a model, and whether it has a fallback. Raises if it has no address or key."""
    origin: object = None
    """That of the model which was asked last."""
    _fitter: ContextFitter | None = None

    async def reply(self, frame: ChatRequest) -> ModelTurn:
        """Raises the last model's `ProviderError` if they all fail."""
        while True:
            has_fallback = len(self.left) > 1
            try:
                if self._fitter is None:
                    self._fitter = self.open_fitter(self.left[0], has_fallback)
                    self.origin = self._fitter.requester.route.origin
                return await self._fitter.reply(frame)
            except FailedForGood as failed:
                error = failed.error
            except ProviderError as raised:
                error = raised
            if not has_fallback:
                raise error
            self._fall_back(error)
            async with self.session.waiting():  # restarts a staleness clock that has nearly run out
                pass

    def _fall_back(self, error: ProviderError) -> None:
        previous = self.left.pop(0)
        self._fitter = None
        logger.info("going on with %s: %s", self.left[0], error)
        if self.session.observed:
            event = FellBack(
                session_id=self.session.id,
                run=self.session.run,
                previous=previous,
                model=self.left[0],
                error=error.message,
            )
            self.session.emit(event)
