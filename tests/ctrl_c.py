"""Pressing Ctrl-C at every call that the library makes during a scenario, one run for each."""

import dis
import random
import signal
import sys
from pathlib import Path

import nursery_guard
from nursery_guard.testing import run_seeded

LIBRARY = str(Path(nursery_guard.__file__).parent)
KIT = str(Path(LIBRARY, "_testing"))
FINALISERS = {"__del__", "_remove"}
"""Python drops what these raise. The second is the callback of a weak set."""


def _is_library(frame):
    name = frame.f_code.co_filename
    return name.startswith(LIBRARY) and not name.startswith(KIT)


def _is_starting(frame):
    """A coroutine's resumption is a call to a profiler too, but Python runs no handler there."""
    operation, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return dis.opname[operation] == "RESUME" and where & 3 == 0


class _Finger:
    """A profile hook that raises a real SIGINT at the given call into or out of the library."""

    def __init__(self, moment):
        self.calls_left = moment
        self.place = None

    def __call__(self, frame, event, arg):
        if event != "call" or frame.f_code.co_name in FINALISERS:
            return
        if not (_is_library(frame) or (frame.f_back and _is_library(frame.f_back))):
            return
        self.calls_left -= _is_starting(frame)
        if self.calls_left < 0:
            sys.setprofile(None)
            self.place = f"{frame.f_code.co_qualname} in {frame.f_code.co_filename}"
            signal.raise_signal(signal.SIGINT)


def interrupt_everywhere(scenario, check, *, every=1):
    """Run `await scenario(facts)` with SIGINT at its first call, then at its second, and so on.

    `facts` is a new dict for each run, for the scenario to fill. Each run must end in a bare
    `KeyboardInterrupt`, and then `check(facts)` must pass. The last run is the first that ends
    before its moment has come. Returns how many were interrupted.

    With `every` above 1, only a seeded sample of about one call in that many is tried.
    """
    steps = random.Random(0)
    moment = interrupted = 0
    while True:
        facts, finger = {}, _Finger(moment)
        try:
            _run_once(scenario, facts, finger)
            check(facts)
        except BaseException as error:
            failure = AssertionError(f"after Ctrl-C at call {moment}: {finger.place}")
            raise failure from error
        if finger.place is None:
            return interrupted
        interrupted += 1
        moment += steps.randrange(1, 2 * every)


def _run_once(scenario, facts, finger):
    async def main():
        sys.setprofile(finger)
        try:
            await scenario(facts)
        finally:
            sys.setprofile(None)

    try:
        run_seeded(main, seed=0)
    except KeyboardInterrupt:
        assert finger.place is not None
    else:
        assert finger.place is None, "the KeyboardInterrupt was lost"
