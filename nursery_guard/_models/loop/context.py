"""Getting a reply from one model, however long the conversation has grown."""

import itertools
import math
from typing import Literal

import attrs

from nursery_guard import BudgetExhaustedError
from nursery_guard._metering import CHAT, OUTAGES, FailureKind
from nursery_guard._models.loop.body import CHARACTERS_PER_TOKEN, ChatRequest
from nursery_guard._models.loop.compaction import Compaction, without_middle
from nursery_guard._models.loop.conversation import Conversation, ModelTurn
from nursery_guard._models.loop.loop_errors import ContextError
from nursery_guard._models.loop.requests import FailedForGood, Requester
from nursery_guard._util.logs import logger
from nursery_guard._util.text import encodable
from nursery_guard.events import Compacted

MOST_OVERFLOWS = 5
"""How often one reply is asked for again after the server has found the request too long."""
_FULL = 0.8
"""The share of a known context window that a request may fill. The rest is for the reply."""
_AFTER_OVERFLOW = 0.75
"""The share of a refused conversation that is taken to be the room."""

_SUMMARISE = (
    "You summarise an agent's work so far, so that it can go on without the transcript. Keep "
    "every instruction that it was given, its findings, the ids that it may need, and what is "
    "left to do. Do not continue the work yourself."
)


def estimated_tokens(characters: int) -> int:
    return math.ceil(characters / CHARACTERS_PER_TOKEN)


@attrs.frozen
class ContextFitter:
    """One model's view of a conversation."""

    conversation: Conversation
    requester: Requester

    async def reply(self, frame: ChatRequest) -> ModelTurn:
        """Send the conversation in that frame, and compact it first if it must be.

        Raises:
            ContextError: It cannot fit. Nothing is left compacted.
            BudgetExhaustedError: It cannot be paid for. Nothing is left compacted.
            FailedForGood: For any other failure.
        """
        whole = list(self.conversation.entries)
        try:
            await self._fit_known_limit(frame)
            return await self._ask_until_it_fits(frame)
        except (ContextError, BudgetExhaustedError):
            self.conversation.entries = whole
            raise

    async def _fit_known_limit(self, frame: ChatRequest) -> None:
        route = self.requester.route
        if route.context is None:
            return
        fixed = self._fixed_size(frame)
        if estimated_tokens(fixed) > route.context:
            raise ContextError(
                f"{route.model} has a context of {route.context:,} tokens, and the prompt, "
                f"instructions and tools alone take about {estimated_tokens(fixed):,}."
            )
        await self._compact(frame, self._room(frame, route.context))

    def _room(self, frame: ChatRequest, context: int) -> int:
        """The characters of conversation that fit a window of that many tokens."""
        cap = CHAT.cap(self.requester.route.params)
        tokens = min(context * _FULL, context - (cap or 0))
        tokens = max(tokens, context / 2)  # max_tokens is often set as high as it will go
        return int(tokens * self.requester.characters_per_token) - self._fixed_size(frame)

    async def _ask_until_it_fits(self, frame: ChatRequest) -> ModelTurn:
        for overflows in itertools.count():
            try:
                return await self._ask_within_funds(frame)
            except FailedForGood as failed:
                if failed.kind is not FailureKind.OVERFLOW:
                    raise
                error = failed.error
            room = int(self._size() * _AFTER_OVERFLOW)
            context = self.requester.route.context  # a server that cuts a prompt shows its own
            if context is not None:
                if estimated_tokens(self._fixed_size(frame)) > context:
                    break
                room = min(room, self._room(frame, context))
            if overflows == MOST_OVERFLOWS or not await self._compact(frame, room):
                break
        raise ContextError(error.message, error.status, error.code)

    async def _ask_within_funds(self, frame: ChatRequest) -> ModelTurn:
        """The results that a last turn brings may be longer than was kept back for."""
        origin = self.requester.route.origin
        while True:
            try:
                return await self.requester.ask(frame.around(self.conversation.messages(origin)))
            except BudgetExhaustedError:
                if not frame.overdraw:
                    raise
                size = self._size()
                compaction = Compaction(self.conversation, origin, int(size * _AFTER_OVERFLOW))
                if self._shorten(compaction, frame, size) >= size:
                    raise

    def _size(self) -> int:
        return self.conversation.size(self.requester.route.origin)

    def _fixed_size(self, frame: ChatRequest) -> int:
        """The characters that no compaction can touch."""
        return frame.around([{"role": "user", "content": self.conversation.prompt.text}]).size()

    async def _compact(self, frame: ChatRequest, room: int) -> bool:
        """Try to bring the conversation within the room. Returns whether it has shrunk."""
        before = self._size()
        if before <= room:
            return False
        steering = self.requester.steering
        compaction = Compaction(self.conversation, self.requester.route.origin, max(room, 0))
        shortened = self._shorten(compaction, frame, before)

        count = compaction.old_entries()
        if count:
            summary = await self._summary(compaction, count, frame)
            recap = await steering.toolset.delegations.recap(steering.session)
            recap = without_middle(steering.keys.hide(recap), compaction.summary_size)
            text = f"A summary of your work so far:\n{summary}\n\nYour open work:\n{recap}"
            compaction.replace(count, encodable(text))
        return self._report("summarised", frame, shortened) < before

    def _shorten(self, compaction: Compaction, frame: ChatRequest, was: int) -> int:
        """Cut results, and return the conversation's new size."""
        steering = self.requester.steering
        compaction.shorten(lambda text: steering.toolset._park(steering.session, text))
        return self._report("shortened", frame, was)

    async def _summary(self, compaction: Compaction, count: int, frame: ChatRequest) -> str:
        """The model's summary of those entries, or if it gives none, their start and end."""
        transcript = compaction.transcript(count)
        # The frame's own system prompt and tools are left out, so their room is free.
        shown = without_middle(transcript, compaction.target + self._fixed_size(frame))
        words = compaction.summary_size // 8
        prompt = f"{shown}\n\nSummarise the transcript above, in at most {words} words."
        request = ChatRequest(_SUMMARISE, messages=[{"role": "user", "content": prompt}])
        request = attrs.evolve(request, is_summary=True, overdraw=frame.overdraw)
        try:
            summary = (await self.requester.ask(request)).text
        except FailedForGood as failed:
            if failed.kind in OUTAGES:
                raise
            logger.info("old turns are cut, since they got no summary: %s", failed.error)
            summary = ""
        return without_middle(summary.strip() or transcript, compaction.summary_size)

    def _report(
        self, method: Literal["shortened", "summarised"], frame: ChatRequest, was: int
    ) -> int:
        """Emit an event if the conversation's size has changed, and return that size."""
        size, session = self._size(), self.requester.steering.session
        if size != was and session.observed:
            fixed, per_token = self._fixed_size(frame), self.requester.characters_per_token
            event = Compacted(
                session_id=session.id,
                run=session.run,
                model=self.requester.route.model,
                method=method,
                tokens_before=round((fixed + was) / per_token),
                tokens_after=round((fixed + size) / per_token),
            )
            session.emit(event)
        return size
