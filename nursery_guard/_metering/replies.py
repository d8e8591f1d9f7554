"""A reply on its way from the task that receives it to the caller that reads it."""

import trio
from trio.lowlevel import ParkingLot

from nursery_guard import SessionLocal
from nursery_guard._util.interrupts import protected

Headers = list[tuple[bytes, bytes]]

_ROOM = 2**20


@protected
class Reply:
    """Holds what the caller has not read yet, so that a slow caller never holds up a lease."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: Headers = []
        self.scope = trio.CancelScope()
        """Around the exchange that fills it."""
        self.is_complete = False
        """The model has finished, so a caller that leaves now need not stop the exchange."""
        self.is_download = False
        """It holds no lease, and so goes at its caller's pace."""
        self._pieces: list[bytes] = []
        self._unread = 0
        self._error: Exception | None = None
        self._ended = False
        self._changed: ParkingLot | None = None
        """None while nobody waits, as for most of the pieces that are added."""

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.unpark_all()
            self._changed = None

    async def _wait_for_change(self) -> None:
        if self._changed is None:
            self._changed = ParkingLot()
        await self._changed.park()

    # For the exchange

    def begin(self, status: int, headers: Headers) -> None:
        self.status, self.headers = status, headers
        self._wake()

    def add(self, piece: bytes) -> None:
        if piece:
            self._pieces.append(piece)
            self._unread += len(piece)
            self._wake()

    @property
    def is_full(self) -> bool:
        return self._unread > _ROOM

    async def wait_for_room(self) -> None:
        while self.is_full:
            await self._wait_for_change()

    def end(self, error: Exception | None = None) -> None:
        self._ended, self._error = True, error
        self._wake()

    # For the caller

    @property
    def is_spent(self) -> bool:
        """Whether it has ended well, and all of it has been read."""
        return self._ended and not self._pieces and self._error is None

    async def wait_for_head(self) -> None:
        """Raises what the exchange raised, if it ended with no response."""
        while self.status is None and not self._ended:
            await self._wait_for_change()
        if self.status is None:
            await trio.lowlevel.checkpoint_if_cancelled()
            assert self._error is not None
            raise self._error

    def read_nowait(self) -> bytes:
        """All that has come since the last read."""
        data = b"".join(self._pieces)
        self._pieces, self._unread = [], 0
        self._wake()
        return data

    async def read(self) -> bytes:
        """Wait for more. Gives nothing at the end, or raises what broke the reply off."""
        while not (self._pieces or self._ended):
            await self._wait_for_change()
        if not self._pieces and self._error is not None:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise self._error
        return self.read_nowait()

    async def aclose(self) -> None:
        """Hang up. Once this returns, the request has been charged and holds nothing."""
        if not self.is_complete:
            self.scope.cancel()
        with trio.CancelScope(shield=True):
            await self.wait_for_end()
        self._pieces = []

    async def wait_for_end(self) -> None:
        while not self._ended:
            await self._wait_for_change()


open_replies = SessionLocal[dict[int, Reply]]("replies", factory=lambda session: {})
"""Those that a session's clients have not read to the end, by number."""
