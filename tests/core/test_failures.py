"""Where exceptions go."""

import gc
import traceback
import weakref

import pytest
import trio

from nursery_guard import open_session, spawn_subagent, start_subagent
from nursery_guard.testing import assert_no_leaks
from tests.helpers import fail, forever, scheduled, sleep, slow_cleanup

LOST_BY_THE_ROOT = "'root' (r) raised an exception while it was already stopping"


async def raise_in_cleanup(session, error):
    try:
        await trio.sleep_forever()
    finally:
        raise error


@pytest.mark.parametrize("make", [KeyError, lambda: ExceptionGroup("mine", [KeyError()])])
@scheduled
async def test_the_very_object_is_raised_and_nobody_else_is_touched(make, log):
    error = make()
    async with open_session() as root:
        sibling = start_subagent(root, sleep, 5, "fine")
        child = start_subagent(root, spawn_subagent, fail, error)
        depths = set()
        for _ in range(3):
            with pytest.raises(type(error)) as caught:
                await child.result()
            assert caught.value is error
            depths.add(len(traceback.extract_tb(error.__traceback__)))
        assert len(depths) == 1
        assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
        assert await sibling.result() == "fine"
    assert log.text == ""


@scheduled
async def test_a_linked_child_fails_its_parent(log):
    error = KeyError()

    async def parent(session):
        start_subagent(session, forever)
        await start_subagent(session, fail, error, linked=True).wait()
        raise AssertionError("not reached")

    async with open_session() as root:
        with pytest.raises(KeyError) as caught:
            await spawn_subagent(root, parent)
        start_subagent(root, forever, linked=True).cancel()
    assert caught.value is error
    assert log.text == ""


@pytest.mark.parametrize("source", ["body", "linked", "helper"])
@scheduled
async def test_an_exception_leaves_the_root_unwrapped_after_the_children(source):
    error = KeyError()

    async def main():
        async with open_session() as root:
            start_subagent(root, slow_cleanup, 2)
            if source == "body":
                await fail(root, error, 1)
            elif source == "linked":
                start_subagent(root, fail, error, 1, linked=True)
            else:
                root.start_soon(fail, root, error, 1)
            await trio.sleep_forever()

    with pytest.raises(KeyError) as caught:
        await main()
    assert (caught.value, error.__context__, trio.current_time()) == (error, None, 3)


@pytest.mark.parametrize("first", ["cancel", "outer", "linked"])
@scheduled
async def test_the_bodys_exception_leaves_even_if_it_was_not_first(first, log):
    linked = OSError()

    async def main():
        with trio.CancelScope() as outer:
            async with open_session(id="r") as root:
                if first == "linked":
                    start_subagent(root, fail, linked, linked=True)
                else:
                    (outer if first == "outer" else root).cancel()
                await raise_in_cleanup(root, KeyError())

    with pytest.raises(KeyError):
        await main()
    assert log.errors() == ([linked] if first == "linked" else [])
    assert log.messages == [LOST_BY_THE_ROOT] * len(log.errors())


@scheduled
async def test_an_uncollected_failure_is_logged_when_its_handle_is_dropped(log):
    error = KeyError()
    async with open_session() as root:
        child = start_subagent(root, fail, error)
        await child.wait()
        assert log.errors() == []
        del child
        assert log.errors() == [error]
    assert log.errors() == [error]
    assert log.messages == [f"'fail' ({root.id}.1) failed, and nobody asked for its result"]
    assert "Traceback" in log.text


@scheduled
async def test_uncollected_failures_are_logged_once_when_the_parent_ends(log):
    errors = [KeyError(), OSError()]
    async with open_session() as root:
        children = [start_subagent(root, fail, error) for error in errors]
    assert set(log.errors()) == set(errors)
    del children
    assert len(log.errors()) == 2


@scheduled
async def test_an_exception_from_cleanup_loses_and_is_logged(log):
    error = KeyError()

    async def in_own_nursery(session):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(raise_in_cleanup, session, error)
            await trio.sleep_forever()

    with trio.move_on_after(1):
        async with open_session() as root:
            child = start_subagent(root, in_own_nursery)
    assert child.state == "cancelled"
    assert [group.exceptions for group in log.errors()] == [(error,)]
    assert "'in_own_nursery'" in log.messages[0]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("grouped", [False, True])
@scheduled
async def test_an_interrupt_cancels_the_tree_and_leaves_unwrapped(kind, grouped, log):
    interrupt, second, other = kind(), kind(), KeyError()
    raised = BaseExceptionGroup("", [other, interrupt]) if grouped else interrupt
    roots = []

    async def main():
        async with open_session(id="r") as root:
            roots.append(root)
            start_subagent(root, raise_in_cleanup, second)
            start_subagent(root, spawn_subagent, fail, raised, 1)

    with pytest.raises(kind) as caught:
        await main()
    assert caught.value is interrupt
    lost = [(other,)] * grouped + [second] * (kind is SystemExit)  # a second Ctrl-C is no news
    assert [getattr(error, "exceptions", error) for error in log.errors()] == lost
    assert log.messages == [LOST_BY_THE_ROOT] * len(lost)
    assert_no_leaks(roots[0])


@scheduled
async def test_an_interrupt_outranks_the_roots_failure(log):
    error = KeyError()

    async def main():
        async with open_session(id="r") as root:
            start_subagent(root, raise_in_cleanup, SystemExit())
            await fail(root, error, 1)

    with pytest.raises(SystemExit):
        await main()
    assert (log.errors(), log.messages) == ([error], [LOST_BY_THE_ROOT])


@scheduled
async def test_a_group_with_nothing_but_interrupts_leaves_as_its_first(log):
    group = BaseExceptionGroup("", [SystemExit(), KeyboardInterrupt()])
    with pytest.raises(SystemExit):
        async with open_session() as root:
            start_subagent(root, fail, group)
    assert log.errors() == [group.exceptions[1]]


@scheduled
async def test_the_body_can_raise_the_failure_of_its_linked_child_and_nothing_is_lost(log):
    async def main():
        async with open_session() as root:
            child = start_subagent(root, fail, KeyError(), linked=True)
            with trio.CancelScope(shield=True):
                await child.result()

    with pytest.raises(KeyError):
        await main()
    assert log.messages == []


@scheduled(count=1)
async def test_an_exception_keeps_its_context_on_the_way_out_of_the_root():
    error = KeyError()
    error.__context__ = context = OSError()
    with pytest.raises(KeyError):
        async with open_session():
            raise error
    assert error.__context__ is context


@scheduled
async def test_a_cancellation_that_escapes_its_own_scope_ends_the_run_as_cancelled():
    async def leak(session):
        with trio.move_on_after(0), pytest.raises(trio.Cancelled) as caught:
            await trio.sleep_forever()
        raise caught.value

    async with open_session() as root:
        child = start_subagent(root, leak)
    assert child.state == "cancelled"


@pytest.mark.parametrize("same", [False, True])
@scheduled
async def test_a_second_exit_is_logged_unless_it_is_the_same_one(same, log):
    second = SystemExit(2)
    first = second if same else KeyboardInterrupt()

    async def main():
        async with open_session() as root:
            start_subagent(root, raise_in_cleanup, second)
            start_subagent(root, fail, first, 1)

    with pytest.raises(type(first)):
        await main()
    assert log.errors() == ([] if same else [second])


@scheduled(count=1)
async def test_an_interrupt_from_a_root_that_is_already_stopping_leaves_unwrapped():
    async def main():
        async with open_session() as root:
            root.cancel()
            raise BaseExceptionGroup("", [SystemExit()])

    with pytest.raises(SystemExit):
        await main()


@pytest.mark.parametrize("base", [Exception, SystemExit])
async def test_a_closed_root_keeps_no_exception_alive(base):
    class Big(base):
        pass

    try:
        async with open_session() as root:
            root.cancel()
            raise Big
    except Big as error:
        kept = weakref.ref(error)
    gc.collect(1)
    assert (kept(), root.state) == (None, "cancelled")


@scheduled
async def test_a_run_fails_with_the_translation_of_its_error(log):
    async def child(session, translate):
        session.translate_failure(translate)
        raise ValueError("wrapped")

    async with open_session() as root:
        with pytest.raises(KeyError, match="child: wrapped"):
            await spawn_subagent(root, child, lambda it, error: KeyError(f"{it.name}: {error}"))
        with pytest.raises(ValueError, match="wrapped"):
            await spawn_subagent(root, child, lambda session, error: 1 / 0)
        with pytest.raises(ValueError, match="wrapped"):
            await spawn_subagent(root, child, lambda session, error: None)
    assert [type(error) for error in log.errors()] == [ZeroDivisionError, TypeError]
    assert str(log.errors()[1]) == "fn must return an exception, not None"
    assert log.records[0].getMessage().startswith("callback functools.partial(<function")


@scheduled
async def test_an_error_in_the_cleanup_is_translated_too(log):
    async def child(session):
        with pytest.raises(TypeError, match=r"^fn must"):
            session.translate_failure(None)
        session.translate_failure(lambda session, error: KeyError())
        session.cancel()
        raise ValueError

    async with open_session() as root:
        start_subagent(root, child)
    assert [type(error) for error in log.errors()] == [KeyError]


@scheduled
async def test_only_an_exception_is_translated():
    class NoException(BaseExceptionGroup):
        pass

    async def child(session):
        session.translate_failure(lambda session, error: KeyError())
        raise NoException("", [ValueError()])

    async with open_session() as root:
        with pytest.raises(NoException):
            await spawn_subagent(root, child)


@scheduled
async def test_a_run_that_has_ended_lets_go_of_its_callbacks():
    def callback():
        pass

    async with open_session() as root:
        child = start_subagent(root, sleep)
        child.on_end(callback)
        callback = weakref.ref(callback)
    assert (child.state, callback()) == ("completed", None)
