import contextlib
import os
import shutil
import sqlite3
import stat
from pathlib import Path

import pytest
import trio

from nursery_guard import open_session
from nursery_guard._policy.quota import rules, shared_gate, sqlite
from nursery_guard.quota import QuotaError, Rate, open_quota
from tests.ctrl_c import interrupt_everywhere
from tests.policy.quota.helpers import Traffic, assert_idle, until

SAMPLE = Path(__file__).with_name("version-1.db")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd name?#%.db"


def run_sql(path, sql):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(sql)


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.02)
    monkeypatch.setattr(shared_gate, "PATIENCE", 0.02)
    monkeypatch.setattr(shared_gate, "HEARTBEAT", 0.05)
    monkeypatch.setattr(shared_gate, "RETRY", 0.02)


async def refusal(store):
    with pytest.raises(QuotaError) as caught:
        async with open_quota(store=store):
            pass
    return caught.value.message


async def test_a_store_of_version_1_opens_whole(path):
    shutil.copy(SAMPLE, path)
    async with open_quota(store=path, name="survey", usd=9) as quota, open_session() as root:
        await Traffic(quota).ask(root, charge={"usd": 0.25})
    assert quota.statistics().spent == 1.75


async def test_a_bad_path_is_explained(tmp_path):
    assert "is a folder" in await refusal(tmp_path)
    assert "folder of the quota store" in await refusal(tmp_path / "missing" / "quota.db")
    assert "File name too long" in await refusal(tmp_path / ("x" * 300))


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("PRAGMA user_version = 2", "has format version 2"),
        ("PRAGMA application_id = 0", "is not a quota store: it is another SQLite database"),
        ("REPLACE INTO quotas VALUES ('default', '{}')", "is damaged"),
        (None, "is not a quota store: file is not a database"),
    ],
)
async def test_a_file_that_we_cannot_use_is_explained_and_left_alone(path, sql, words):
    if sql is None:
        path.write_text("[rates.acme]\nconcurrent = 2\n")
    else:
        shutil.copy(SAMPLE, path)
        run_sql(path, sql)
    before = path.read_bytes()
    assert words in await refusal(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


async def test_an_empty_file_becomes_a_store_and_a_tilde_is_home(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    path.touch()
    async with open_quota(store=f"~/{path.name}"):
        pass
    assert path.stat().st_size > 0


async def test_a_store_that_is_upgraded_under_a_run_fails_its_requests(path, impatient):
    async with open_quota(store=path) as quota, open_session() as root:
        run_sql(path, "PRAGMA user_version = 2")
        with pytest.raises(QuotaError, match="has format version 2"):
            await Traffic(quota).ask(root)


async def test_a_locked_store_stops_requests_with_one_warning_and_fails_none(path, impatient, log):
    async with open_quota(store=path) as quota, open_session() as root:
        traffic = Traffic(quota)
        with contextlib.ExitStack() as lock:
            async with quota.request(root, "acme/big"):
                lock.enter_context(locked(path))
                root.charge(usd=1)
            root.start_soon(traffic.ask, root)
            await until(lambda: log.records)
            await trio.sleep(0.15)
            assert traffic.began == []
    assert len(traffic.began) == 1
    assert [record.levelname for record in log.records] == ["WARNING"]
    assert "another process holds the lock" in log.messages[0]
    assert "suspended" in log.messages[0]
    async with open_quota(store=path) as quota:
        assert quota.statistics().spent == 1


async def test_a_lock_that_is_soon_released_is_waited_for_in_silence(path, log, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.01)
    monkeypatch.setattr(shared_gate, "RETRY", 0.01)

    async def release():
        await trio.sleep(0.1)
        lock.close()

    with contextlib.ExitStack() as lock:
        lock.enter_context(locked(path))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(release)
            async with open_quota(store=path) as quota:
                assert_idle(quota)
    assert log.messages == []


async def test_opening_a_store_that_stays_locked_fails_and_says_why(path, impatient):
    with locked(path):
        assert "another process holds the lock" in await refusal(path)


@pytest.mark.parametrize("once_open", [False, True])
async def test_a_cancel_does_not_wait_for_the_lock(path, impatient, monkeypatch, once_open):
    monkeypatch.setattr(shared_gate, "PATIENCE", 3600)
    monkeypatch.setattr(shared_gate, "LAST_WORD", 3600)
    with contextlib.ExitStack() as lock, trio.CancelScope() as scope:
        if not once_open:
            lock.enter_context(locked(path))
            scope.relative_deadline = 0.1
        async with open_quota(store=path) as quota, open_session() as root:
            lock.enter_context(locked(path))
            scope.relative_deadline = 0.1
            await Traffic(quota).ask(root)
    assert scope.cancelled_caught


@pytest.mark.parametrize("suffixes", [[""], ["-wal", "-shm"], ["", "-wal", "-shm"]], ids=str)
async def test_a_store_that_is_deleted_in_use_is_rebuilt(
    path, impatient, log, monkeypatch, suffixes
):
    monkeypatch.setattr(rules, "REGROUP", 0.1)
    options = {"rates": {"acme": Rate(concurrent=1)}, "store": path, "usd": 5}
    async with open_quota(**options) as quota, open_session() as root:
        await Traffic(quota).ask(root, charge={"usd": 0.5})
        async with quota.request(root, "acme/big"):
            for suffix in suffixes:
                os.remove(f"{path}{suffix}")
            await until(lambda: log.records and not quota._gate._is_lost)
            async with open_quota(**options) as newcomer:
                seen = newcomer.statistics()
        await Traffic(quota).ask(root, charge={"usd": 0.25})
    assert (seen.spent, seen.in_use) == (0.5, 1)
    [warning] = log.messages
    assert warning.endswith("was deleted or replaced in use")
    async with open_quota(**options) as quota:
        assert quota.statistics().spent == 0.75


async def test_a_new_store_and_its_side_files_are_private(path):
    link = path.with_name("link")
    link.symlink_to(path)
    async with open_quota(store=link):
        modes = [stat.S_IMODE(file.stat().st_mode) for file in path.parent.glob("odd*")]
    assert modes == [0o600] * 3


async def test_spending_that_could_not_be_recorded_is_logged(path, impatient, log, monkeypatch):
    monkeypatch.setattr(shared_gate, "LAST_WORD", 0.1)
    with contextlib.ExitStack() as lock:
        async with (
            open_quota(store=path) as quota,
            open_session() as root,
            quota.request(root, "acme/big"),
        ):
            lock.enter_context(locked(path))
            root.charge(usd=0.25)
    assert log.messages[-1].startswith("$0.25 of spending was not recorded")


@pytest.mark.integration
def test_ctrl_c_leaves_no_lease_in_the_store_and_loses_no_spending(tmp_path):
    async def scenario(facts):
        facts["path"] = tmp_path / f"{len(list(tmp_path.iterdir()))}.db"
        async with open_quota(store=facts["path"]) as quota, open_session() as facts["root"]:
            await Traffic(quota).ask(facts["root"], charge={"usd": 1})
        await trio.lowlevel.checkpoint()

    async def reopen(facts):
        async with open_quota(store=facts["path"], usd=5) as quota:
            assert_idle(quota)
            spent = facts["root"].statistics().own.usd if "root" in facts else 0
            assert quota.statistics().spent == spent

    assert interrupt_everywhere(scenario, lambda facts: trio.run(reopen, facts), every=4) > 25
