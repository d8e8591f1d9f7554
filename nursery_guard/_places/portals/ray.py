"""A Ray actor of its own. Both ends are here.

Ray may reorder separate calls, so only one `put` and one `get` are ever in flight, and each
carries a batch of frames.
"""

import contextlib
import functools
import os
import queue
import threading
from typing import Any, NoReturn

import trio

from nursery_guard._places.crossing.call_client import MOST_UNREAD
from nursery_guard._places.portals.remote import Gone, RemotePlace, Transport
from nursery_guard._places.portals.worker import Worker
from nursery_guard._util.blocking import run_blocking
from nursery_guard._util.interrupts import protected
from nursery_guard._util.text import describe

# A restart or a retry would run the subagent again, and spend its money again.
_FIXED_OPTIONS = {"max_concurrency": 2, "max_restarts": 0, "max_task_retries": 0}

# Each run has a new actor, which ends with it.
_REFUSED_OPTIONS = {*_FIXED_OPTIONS, "name", "lifetime", "get_if_exists"}

DEATH_PATIENCE = 5.0
"""Seconds to wait for Ray to confirm a kill. It cannot while the actor's node is frozen."""


class OnRay(RemotePlace):
    name = "on_ray"
    placement_advice = (
        " Ray has no room for an actor with its options. Actors that wait for their subagents "
        "keep their resources, so ask for scarce ones only at the leaves."
    )

    def __init__(
        self, max_silence: float, placement_timeout: float, options: dict[str, Any]
    ) -> None:
        super().__init__(max_silence, placement_timeout)
        refused = _REFUSED_OPTIONS.intersection(options)
        if refused:
            raise ValueError(
                f"on_ray() does not take {min(refused)}: each run has one new actor, "
                "which ends with it and is never restarted"
            )
        self._options = {"num_cpus": 0, **options, **_FIXED_OPTIONS}

    def transport(self) -> Transport:
        return _ActorTransport(self._options, self.max_silence)


# At home. Ray is imported only here, so that a far end can name this place without that cost.


@functools.cache
def _actor_class() -> Any:
    import ray

    return ray.remote(SubagentActor)


@protected
class _ActorTransport:
    def __init__(self, options: dict[str, Any], max_silence: float) -> None:
        self._options = options
        self._max_silence = max_silence
        self._actor: Any = None

    async def open(self) -> None:
        self._actor = await run_blocking(self._create)

    def _create(self) -> Any:
        import ray

        if not ray.is_initialized():  # Ray would start a cluster of its own choosing
            raise RuntimeError("on_ray() needs a cluster: call ray.init() first")
        return _actor_class().options(**self._options).remote(self._max_silence)

    async def send(self, frames: list[bytes]) -> None:
        await run_blocking(self._call, "put", frames, abandon=True)

    async def receive(self) -> list[bytes]:
        frames: list[bytes] = await run_blocking(self._call, "get", abandon=True)
        return frames

    def _call(self, method: str, *args: object) -> Any:
        import ray

        try:
            if not ray.is_initialized():
                raise RuntimeError("Ray has been shut down")
            return ray.get(getattr(self._actor, method).remote(*args))
        except Exception as error:
            raise Gone(f"its actor is gone ({describe(error)})") from None

    async def kill(self) -> None:
        await run_blocking(self._kill)

    def _kill(self) -> None:
        import ray

        with contextlib.suppress(Exception):  # the cluster has gone, and the actor with it
            if ray.is_initialized():
                ray.kill(self._actor)

    async def close(self, patience: float) -> None:
        """An actor never exits by itself, so there is nothing to be patient about."""
        if self._actor is None:
            return
        with trio.move_on_after(DEATH_PATIENCE):
            await run_blocking(self._kill, abandon=True)
            try:
                while True:
                    await self.receive()
            except Gone:
                return


# In the actor


def _give_up() -> NoReturn:
    os._exit(1)


class SubagentActor:
    def __init__(self, max_silence: float) -> None:
        self._max_silence = max_silence
        self._outbox: queue.Queue[bytes | threading.Event] = queue.Queue(MOST_UNREAD)
        self._flushes: list[threading.Event] = []
        """Those that the last `get` took from the outbox."""
        self._worker = Worker(self._write, max_silence, _give_up, self._flush)
        threading.Thread(target=self._worker.run, name="subagent", daemon=True).start()

    def _write(self, item: bytes | threading.Event) -> None:
        """Code that reports faster than home reads must wait, as it does at a full socket.

        The wait is counted in steps, so that a pause of this process is not held against home.
        """
        for _ in range(10):
            with contextlib.suppress(queue.Full):
                return self._outbox.put(item, timeout=self._max_silence / 10)
        _give_up()

    def _flush(self) -> None:
        arrived = threading.Event()
        self._write(arrived)
        arrived.wait()

    def put(self, frames: list[bytes]) -> None:
        for frame in frames:
            self._worker.receive(frame)

    def get(self) -> list[bytes]:
        """Wait for frames. Pings see to it that the wait is short."""
        for arrived in self._flushes:  # home asks again only once it has the last batch
            arrived.set()
        items = [self._outbox.get()]
        items.extend(self._outbox.get() for _ in range(self._outbox.qsize()))
        self._flushes = [item for item in items if isinstance(item, threading.Event)]
        return [item for item in items if isinstance(item, bytes)]
