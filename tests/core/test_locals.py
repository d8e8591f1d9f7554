import gc
import weakref

import pytest
import trio

from nursery_guard import SessionLocal, open_session, resume_subagent, start_subagent
from tests.helpers import scheduled, sleep


@scheduled
async def test_a_value_outlasts_a_resume_and_belongs_to_one_session():
    notes, other = SessionLocal("notes", factory=lambda session: [session.id]), SessionLocal("n")

    async def note(session):
        notes.get(session).append(session.run)
        other.set(session, session.run)

    async with open_session(id="r") as root:
        child = start_subagent(root, note)
        await child.wait()
        resume_subagent(root, child, note)
        sibling = start_subagent(root, note)
    assert (notes.get(child.session), other.get(child.session)) == (["r.1", 1, 2], 2)
    assert (notes.get(sibling.session), notes.get(root)) == (["r.2", 1], ["r"])


async def test_a_missing_value_is_the_callers_default_then_the_slots_then_an_error():
    plain, defaulted = SessionLocal("plain"), SessionLocal("defaulted", None)
    made = SessionLocal("made", factory=lambda session: 1)
    async with open_session(id="r") as root:
        assert (plain.get(root, 5), defaulted.get(root, 5), made.get(root, 5)) == (5, 5, 5)
        assert (defaulted.get(root), made.get(root), made.get(root, 5)) == (None, 1, 1)
        with pytest.raises(LookupError, match=r"^<SessionLocal 'plain'> has no value for <Root"):
            plain.get(root)


@scheduled(count=1)
async def test_a_value_is_freed_with_the_last_handle():
    class Big:
        pass

    slot = SessionLocal("big", factory=lambda session: Big())
    async with open_session() as root:
        child = start_subagent(root, sleep)
        value = weakref.ref(slot.get(child.session))
        await child.wait()
        assert value() is not None
        del child
        await trio.sleep(1)
        gc.collect(1)
        assert value() is None


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: SessionLocal(""), ValueError, "name must not be empty"),
        (lambda: SessionLocal("n", factory=1), TypeError, "factory must be a function, not 1"),
        (
            lambda: SessionLocal("n", 1, factory=id),
            ValueError,
            "give a default or a factory, not both",
        ),
        (lambda: SessionLocal("n").get("r"), TypeError, "session must be a Session, not 'r'"),
        (lambda: SessionLocal("n").set("r", 1), TypeError, "session must be a Session, not 'r'"),
    ],
)
def test_misuse_names_the_argument(misuse, error, message):
    with pytest.raises(error, match=f"^{message}$"):
        misuse()
