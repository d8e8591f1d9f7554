import threading

import pytest
import trio

from nursery_guard.plan import PlanError, read_plan, save_plan
from nursery_guard.store import Store
from tests.delegation.plan import SAMPLE, cite, edited


@pytest.fixture
def store(tmp_path):
    return cite(Store(tmp_path, project="p", session="s"))


async def test_a_plan_comes_back_exactly_and_only_in_its_own_session(store, tmp_path):
    text = "\ufeff" + edited("\n", "\r\n")
    saved = await save_plan(store, text)
    assert saved.text == text
    assert await read_plan(Store(tmp_path, project="p", session="s")) == saved
    assert await read_plan(Store(tmp_path, project="p", session="other")) is None


@pytest.mark.parametrize(
    "invalid",
    ["", edited("heron", "crane"), edited("heron", "h" * 300)],
    ids=["empty", "citation", "long citation"],
)
async def test_an_invalid_plan_never_replaces_a_valid_one(store, invalid):
    await save_plan(store, SAMPLE)
    with pytest.raises(PlanError):
        await save_plan(store, invalid)
    assert (await read_plan(store)).text == SAMPLE


async def test_a_saved_plan_outlives_what_it_cites(store):
    saved = await save_plan(store, SAMPLE)
    (store.path / "calm-teal-heron.md").unlink()
    assert await read_plan(store) == saved


async def test_file_work_stays_off_the_event_loop(store, monkeypatch):
    threads = []

    def watched(method):
        return lambda *args: threads.append(threading.current_thread()) or method(*args)

    for name in ("__contains__", "write_plan", "read_plan"):
        monkeypatch.setattr(Store, name, watched(getattr(Store, name)))
    await save_plan(store, SAMPLE)
    await read_plan(store)
    assert len(threads) == 3
    assert threading.current_thread() not in threads


async def test_file_work_does_not_queue_behind_the_users_threads(store):
    users = trio.to_thread.current_default_thread_limiter()
    users.total_tokens = 1
    with trio.fail_after(30):
        async with users:
            assert await save_plan(store, SAMPLE) == await read_plan(store)
