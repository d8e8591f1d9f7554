"""Ctrl-C reaches the user's code, and never splits a change to the library's own state."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from nursery_guard import (
    Budget,
    Capacity,
    SessionLocal,
    Usage,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from nursery_guard._util.interrupts import protected
from nursery_guard.testing import assert_no_leaks
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import forever, scheduled, sleep

# These only read, check arguments, build something new, or pass the call on.
SAFE_TO_INTERRUPT = {
    *("open_session", "_call", "Budget.__init__", "Amount.of", "Session.id", "Session.limits"),
}


async def use_everything():
    capacity = Capacity()
    with trio.CancelScope() as outside:
        async with open_session(capacity=capacity, budget=Budget(usd=1), observers=[id]) as root:
            await spawn_subagent(root, sleep)
            await start_subagent(root, forever, timeout=1).wait()
            start_subagent(root, forever).cancel()
            await wait_any([resume_subagent(root, start_subagent(root, sleep), sleep)])
            start_monitor(root, sleep)
            SessionLocal("slot", factory=id).get(root)
            root.start_soon(trio.sleep, 1)
            root.heartbeat()
            root.emit(events.Event(session_id=root.id))
            root.reset_started()
            root.set_limits(root.limits)
            with root.reserve(usd=1):
                root.charge(usd=1)
            async with root.waiting(), capacity.permit("p/a"):
                capacity.resize(total=1)
                capacity.pause("p", 1)
                capacity.cancel_waiters()
            outside.cancel()


@scheduled(count=1)
async def test_ctrl_c_is_held_off_wherever_state_changes():
    exposed = set()

    def note(frame, event, arg):
        path = Path(frame.f_code.co_filename)
        is_ours = path.parent.name in ("_accounting", "_core") and "trio" not in path.parts
        if event == "call" and is_ours and not trio.lowlevel.currently_ki_protected():
            exposed.add(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        await use_everything()
    finally:
        sys.setprofile(None)
    assert exposed - {"Budget.__init__.<locals>.<listcomp>"} <= SAFE_TO_INTERRUPT
    assert "_call" in exposed  # which runs the user's code


@scheduled
async def test_ctrl_c_while_the_root_waits_for_its_children_leaves_unwrapped():
    async def press(session):
        await trio.sleep(1)
        session.heartbeat()
        await trio.sleep_forever()

    def on_progress(event):
        if isinstance(event, events.Progress):
            signal.raise_signal(signal.SIGINT)  # held off here, so trio hands it to the main task

    with pytest.raises(KeyboardInterrupt):
        async with open_session(observers=[on_progress]) as root:
            start_subagent(root, press)
    assert_no_leaks(root)


@scheduled(count=1)
async def test_users_code_is_open_to_ctrl_c():
    async def look(session):
        seen.append(trio.lowlevel.currently_ki_protected())

    seen = []
    async with open_session() as root:
        await spawn_subagent(root, look)
        await look(root)
        root.start_soon(look, root)
    assert seen == [False] * 3


@scheduled(count=1)
async def test_a_services_helper_has_no_frame_that_is_open_to_ctrl_c():
    @protected
    class Service:
        async def keep(self):
            callers.append(sys._getframe(1).f_code.co_name)

    callers = []
    async with open_session() as root:
        root.start_soon(Service().keep)
    assert callers == ["helper"]


CHURN = """
import contextlib, sys, trio
from nursery_guard import *
from nursery_guard.testing import assert_no_leaks

async def churn(session):
    while session.depth < 3:
        await spawn_subagent(session, churn)

async def spin(session):
    while True:
        pass

async def main(mode):
    try:
        async with open_session(Limits(tree=None)) as root:
            for _ in range(4):
                start_subagent(root, churn)
            await trio.sleep(0.01)
            print("ready", flush=True)
            if mode == "spinning":
                start_subagent(root, spin)
            if mode == "body":
                await trio.sleep_forever()
    except KeyboardInterrupt:
        assert_no_leaks(root)
        print("clean")

trio.run(main, sys.argv[1])
"""


@pytest.mark.parametrize("mode", ["body", "leaving", "spinning"])
def test_a_real_ctrl_c_leaks_nothing(mode):
    command = [sys.executable, "-c", CHURN, mode]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "clean\n"
    assert process.returncode == 0


async def pause_a_provider(facts):
    capacity = facts["capacity"] = Capacity(default=1)
    budget = facts["budget"] = Budget(usd=1)

    async def ask(session):
        async with session.expense(usd=0.6):
            capacity.pause("acme", 5)
            with session.throttled():
                await capacity.unpaused("acme/small")
            session.charge(usd=0.1)

    async with open_session(capacity=capacity, budget=budget, stale_after=3) as facts["root"]:
        start_subagent(facts["root"], ask, model="acme/small")
        start_subagent(facts["root"], ask, model="acme/large")
        await capacity.unpaused("acme/small")
        await spawn_subagent(facts["root"], sleep, model="acme/small")
    await trio.lowlevel.checkpoint()


@pytest.mark.parametrize("every", [15, pytest.param(1, marks=pytest.mark.integration)])
def test_ctrl_c_at_any_call_during_a_pause_leaves_nothing_held(every):
    def check(facts):
        if "root" in facts:
            assert_no_leaks(facts["root"])
            assert facts["budget"].held == Usage()
            statistics = facts["capacity"].statistics()
            assert (statistics.pools, statistics.paused) == ({}, set())

    assert interrupt_everywhere(pause_a_provider, check, every=every) > 400 / every


@pytest.mark.parametrize("errors", [[], [KeyError()]])
@scheduled(count=1)
async def test_an_exception_that_ctrl_c_overtakes_in_the_permit_queue_is_logged(errors, log):

    async def press(session):
        await trio.sleep(1)
        session.heartbeat()
        await trio.sleep(1)

    def on_progress(event):
        if isinstance(event, events.Progress):
            signal.raise_signal(signal.SIGINT)

    async def leave(wait):
        async with wait:
            start_subagent(root, press)  # takes the permit
            if errors:
                raise errors[0]

    async def lend(session):
        waits.append(session.waiting())
        await trio.sleep(10)

    waits = []
    async with open_session(capacity=Capacity(total=1), observers=[on_progress]) as root:
        start_subagent(root, lend)
        await trio.sleep(1)
        with pytest.raises(KeyboardInterrupt):  # which trio gives to the main task alone
            await leave(waits[0])
    assert log.errors() == errors
    assert all(message.startswith("'lend' (") for message in log.messages)
