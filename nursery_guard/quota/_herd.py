"""Keeping the separate gates of one trio run from resuming in step.

Trees with a `Capacity` or a quota each share no pause, but they may well share a provider. The
first request after a pause goes exactly at its end, so a hundred such trees would all collide
again. So a gate resumes at a time that is well apart from those of the other paused gates.
"""

import random

import attrs
import trio
from trio.lowlevel import RunVar

from nursery_guard.quota._pace import Pace


@attrs.define
class _Herd:
    jitter: random.Random
    paused: dict[tuple[str, Pace], int] = attrs.Factory(dict)
    """The round in which each provider's pace was last delayed."""


_herd: RunVar[_Herd | None] = RunVar("nursery_guard's paused gates", default=None)


def stagger(provider: str, pace: Pace, now: float) -> None:
    """Delay the first request after this pause. A gate that is paused alone is not delayed."""
    herd = _herd.get()
    if herd is None:
        herd = _Herd(random.Random(trio.current_time()))
        _herd.set(herd)
    herd.paused = {key: each for key, each in herd.paused.items() if key[1].opens_at > now}
    if herd.paused.get((provider, pace)) != pace.round:
        herd.paused[provider, pace] = pace.round
        others = [each for name, each in herd.paused if name == provider and each is not pace]
        pace.keep_clear_of((each.opens_at for each in others), herd.jitter)
