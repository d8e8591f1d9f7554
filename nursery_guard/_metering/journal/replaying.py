"""One request's dealings with its meter's journal."""

from collections.abc import Container

from nursery_guard import RootSession, Session, SessionLocal
from nursery_guard._metering.apis import Json
from nursery_guard._metering.journal.identity import Identity
from nursery_guard._metering.journal.recording import Sample, StoredReply
from nursery_guard._metering.settings import Meter, upward
from nursery_guard._util.interrupts import protected

_samples = SessionLocal[Sample | None]("sample", None)


def name_sample(root: RootSession, name: str, others: Container[str] = ()) -> None:
    """Among equal requests, give this tree's the replies that a tree of this name had before.

    `others` are the names of the trees beside it, whose replies it must leave to them.
    """
    _samples.set(root, Sample(name, others))


@protected
class JournaledRequest:
    def __init__(
        self, meter: Meter, session: Session, asked: Json, url: str | None, model: str
    ) -> None:
        assert meter._journal is not None
        self._journal = meter._journal
        self._is_offline = meter._is_offline
        self._session = session
        self._identity = Identity.of(asked, url)
        self._sample = next(filter(None, map(_samples.get, upward(session))), Sample())
        self._model = model

    async def take(self) -> StoredReply | None:
        return await self._journal.take(self._identity, self._session, self._sample)

    def put_back(self, reply: StoredReply) -> None:
        """Its caller never got it, so the next equal request is to have it."""
        assert reply.number is not None
        self._journal.put_back(self._identity, self._session, self._sample, reply.number)

    def check_may_send(self) -> None:
        if self._is_offline:
            raise self._journal.not_stored(self._identity, self._model)
        self._journal.check_writable()

    async def store(self, reply: StoredReply) -> None:
        await self._journal.store(self._identity, self._session, self._sample, self._model, reply)
