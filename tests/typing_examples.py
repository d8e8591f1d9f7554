"""Checked by mypy, not run. Strict mode fails on an `ignore` that is not needed."""

from typing import assert_type

from nursery_guard import (
    RootSession,
    Session,
    Subagent,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from nursery_guard.patterns import Retry, map_subagents, race_subagents, retry_subagent


async def count(session: Session, text: str) -> int:
    return len(text)


async def shout(session: Session) -> str:
    return "hey"


async def types_flow_through() -> None:
    async with open_session() as root:
        assert_type(root, RootSession)
        assert_type(await spawn_subagent(root, count, "abc"), int)
        child = start_subagent(root, count, "abc")
        assert_type(await child.result(), int)
        assert_type(await wait_any([child]), Subagent[int])
        assert_type(resume_subagent(root, child, shout), Subagent[str])
        assert_type(start_monitor(root, shout), Subagent[str])


async def wrong_arguments_are_caught(root: Session) -> None:
    await spawn_subagent(root, count, 3)  # type: ignore[arg-type]
    start_subagent(root, count)  # type: ignore[arg-type]


async def patterns_keep_the_types(root: Session) -> None:
    words = ["a", "bc"]
    assert_type(await map_subagents(root, count, words, name=str.upper, timeout=1), list[int])
    outcomes = await map_subagents(root, count, words, return_exceptions=True)
    assert_type(outcomes, list[int | Exception])
    assert_type(await race_subagents(root, count, words, accept=lambda size: size > 1), int)
    assert_type(await retry_subagent(root, count, "abc", retry=Retry(models=["acme/big"])), int)


async def wrong_arguments_to_patterns_are_caught(root: Session) -> None:
    await map_subagents(root, count, [3])  # type: ignore[arg-type]
    await map_subagents(root, count, ["a"], linked=True)  # type: ignore[call-overload]
    await race_subagents(root, count, ["a"], timeout="1")  # type: ignore[arg-type]
    await retry_subagent(root, count, 3)  # type: ignore[arg-type]
