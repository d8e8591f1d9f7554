import errno
import itertools
import math
import os
import pickle
import re
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from unittest.mock import Mock

import pytest

from nursery_guard._delegation.store import disk
from nursery_guard._util.ids import WORDS, ids_from
from nursery_guard.store import (
    DamagedFileError,
    InvalidNameError,
    Listing,
    Status,
    Store,
    UnknownDelegationError,
    find_stores,
    project_name,
)
from tests.delegation.store.samples import AWKWARD, ID, done, no_descriptors_left, running


def reopened(store):
    (again,) = find_stores(store.path)
    return again


def fail(monkeypatch, name):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, name, full)


def test_there_are_a_million_ids_and_a_seed_decides_their_order():
    assert math.prod(len(set(words)) for words in WORDS) >= 1_000_000
    assert all(re.fullmatch("[a-z]+", word) for words in WORDS for word in words)
    first, again, other = (list(itertools.islice(ids_from(seed), 20)) for seed in "aab")
    assert first == again
    assert len({*first, *other}) == 40


def test_a_store_that_was_never_written_is_empty_and_makes_nothing(store, tmp_path):
    assert (store.list(), store.read_plan(), ID in store) == (Listing(), None, False)
    for call in (store.read, store.mark_read):
        with pytest.raises(UnknownDelegationError, match=ID) as caught:
            call(ID)
    assert pickle.loads(pickle.dumps(caught.value)).id == ID
    assert list(tmp_path.iterdir()) == []


def test_the_default_is_the_data_folder_and_the_current_project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "nursery-guard" / "delegations" / project_name(".") / "s"
    assert Store(session="s").path == path


def test_a_project_name_is_readable_and_follows_the_real_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "my app")
    assert re.fullmatch("my-app-[0-9a-f]{12}", project_name(tmp_path / "my app"))
    assert project_name(tmp_path / "link") == project_name(tmp_path / "my app")
    assert project_name("/a/app") != project_name("/b/app")
    for odd in ("/", "/" + "\U00020000" * 60, "/a\n\udcff"):
        Store(project=project_name(odd), session="s")


BAD = ["../x", "/etc/x", "a/b", "a\\b", "", ".", "..", "a-b-c\0", "a-b-c\n", "a-b-" + "c" * 300]


@pytest.mark.parametrize("name", BAD, ids=range(len(BAD)))
def test_a_bad_name_is_refused_with_nothing_made(store, tmp_path, name):
    for call in (
        lambda: Store(tmp_path, project=name, session="s"),
        lambda: Store(tmp_path, session=name),
        lambda: store.create(done(id=name)),
        lambda: store.save(done(id=name), ""),
        lambda: store.read(name),
        lambda: store.mark_read("ref:" + name),
        lambda: name in store,
    ):
        with pytest.raises(InvalidNameError):
            call()
    assert list(tmp_path.iterdir()) == []


def test_misuse_names_the_argument(store):
    with pytest.raises(TypeError, match="body"):
        store.create(done(), b"")
    with pytest.raises(TypeError, match="title"):
        done(title=None)
    with pytest.raises(ValueError, match=r"started.*time zone"):
        done(started=datetime(2026, 1, 1))


def test_of_many_threads_one_gets_an_id(store):
    def create(number):
        try:
            store.create(running(), str(number))
        except FileExistsError:
            return None
        return str(number)

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(create, range(8)))
    assert store.read(f"ref:{ID}") == (running(), winner)


def test_the_listing_is_oldest_first_and_leaves_other_files_out(store):
    newer = done(id="a-b-c", started=done().started + timedelta(seconds=1))
    store.create(newer)
    store.create(done())
    store.write_plan("a plan")
    (store.path / "README.md").touch()
    assert store.list() == Listing((done(), newer))


def test_a_read_mark_outlasts_saves_and_reopening_but_not_its_file(store):
    store.create(done())
    store.read(ID)
    assert store.read(ID)[0].unread
    store.mark_read(f"ref:{ID}")
    store.save(done(title="Better"), "")
    assert reopened(store).list().delegations == (done(title="Better", unread=False),)
    (store.path / f"{ID}.md").unlink()
    store.create(done())
    assert store.read(ID)[0].unread


def test_files_and_new_folders_are_private(store, tmp_path):
    store.create(done(unread=False))
    store.write_plan("")
    modes = [(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")]
    assert sorted(modes) == [(False, 0o600)] * 3 + [(True, 0o700)] * 3


def test_a_save_syncs_the_file_then_names_it_then_syncs_the_folder(store, monkeypatch):
    store.create(running())
    steps, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: steps.append(os.fstat(fd)))
    monkeypatch.setattr(os, "replace", lambda *names: (steps.append("name"), replace(*names)))
    store.save(done(), "result")
    file, name, folder = steps
    assert file.st_size == (store.path / f"{ID}.md").stat().st_size
    assert name == "name"
    assert os.path.samestat(folder, store.path.stat())


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_keeps_the_old_file_and_only_an_end_drops_the_claim(store, monkeypatch, step):
    store.create(running(), "old")
    fail(monkeypatch, step)
    for delegation, status in (running(), "running"), (done(), "interrupted"):
        with pytest.raises(OSError, match="No space"):
            store.save(delegation, "new")
        assert (store.read(ID)[0].status, store.read(ID)[1]) == (status, "old")
        assert os.listdir(store.path) == [f"{ID}.md"]


def test_a_save_makes_up_for_a_failed_create(store, monkeypatch):
    with monkeypatch.context() as patch:
        fail(patch, "link")
        with pytest.raises(OSError, match="No space"):
            store.create(running())
    assert os.listdir(store.path) == []
    store.save(running(), "so far")
    assert store.read(ID) == (running(), "so far")


def test_a_file_in_the_way_of_the_folder_is_not_mistaken_for_a_taken_id(store, tmp_path):
    (tmp_path / "delegations").touch()
    with pytest.raises(NotADirectoryError):
        store.create(done())


def test_an_ended_delegation_holds_no_descriptor(store):
    before = len(os.listdir("/dev/fd"))
    store.create(running())
    store.save(running(), "more")
    with pytest.raises(FileExistsError):
        store.create(running())
    store.save(done(), "all")
    assert len(os.listdir("/dev/fd")) <= before


def test_a_version_replaced_under_a_reader_is_not_taken_for_dead(store, monkeypatch):
    store.create(running(), "old")

    def save_first(file):
        monkeypatch.undo()
        store.save(running(), "new")
        return disk.is_claimed(file)

    monkeypatch.setattr(disk, "is_claimed", save_first)
    assert store.read(ID) == (running(), "new")


def test_a_sweep_takes_litter_and_spares_a_write_in_progress(store, monkeypatch):
    store.create(running())
    litter, replace = store.path / ".writing-dead.tmp", os.replace
    litter.touch()

    def sweep_first(*names):
        disk.sweep(store.path)
        replace(*names)

    monkeypatch.setattr(os, "replace", sweep_first)
    store.save(done(), "result")
    assert os.listdir(store.path) == [f"{ID}.md"]
    assert store.read(ID)[0].status is Status.COMPLETE


def test_what_is_too_large_to_read_is_not_written(store, monkeypatch):
    store.create(done(), "x" * 1000)
    monkeypatch.setattr(disk, "LIMIT", 1000)
    with pytest.raises(OSError, match="larger than the limit"):
        store.save(done(), "y" * 1000)
    with pytest.raises(DamagedFileError, match="larger than the limit"):
        store.read(ID)


@pytest.mark.parametrize("text", ["", AWKWARD, "\ufeffplan", "\0plan", "p\0"], ids=range(5))
def test_a_plan_comes_back_exactly(store, text):
    store.write_plan("an earlier one")
    store.write_plan(text)
    assert reopened(store).read_plan() == text


def test_a_damaged_plan_is_named(store):
    store.write_plan("")
    (store.path / "plan.md").write_bytes(b"\xe9")
    with pytest.raises(DamagedFileError, match=r"plan\.md: line 1: not UTF-8"):
        store.read_plan()


@pytest.mark.parametrize(
    "look",
    [Store.list, Store.read_plan, lambda store: store.read(ID), reopened],
    ids=["list", "read_plan", "read", "find_stores"],
)
def test_running_out_of_descriptors_is_not_damage(store, look):
    store.create(done())
    store.write_plan("plan")
    with pytest.raises(OSError, match="Too many open files"), no_descriptors_left():
        look(store)


@pytest.mark.parametrize("number", [errno.ENFILE, errno.ENOMEM, errno.ENOLCK, errno.EIO])
def test_no_other_failure_of_the_machine_is_damage(store, monkeypatch, number):
    store.create(done())
    monkeypatch.setattr(disk, "is_claimed", Mock(side_effect=OSError(number, "failed")))
    with pytest.raises(OSError, match="failed"):
        store.list()


def test_a_file_that_may_not_be_read_does_not_hide_the_rest(store, monkeypatch):
    store.create(done())
    monkeypatch.setattr(disk, "open_to_read", Mock(side_effect=OSError(errno.EACCES, "denied")))
    assert store.list().damaged == (f"{store.path / ID}.md: denied",)


def test_stores_are_found_from_any_level(store, tmp_path):
    other = Store(tmp_path / "delegations", project="second", session="s")
    store.create(done())
    other.write_plan("")
    levels = tmp_path, tmp_path / "delegations", store.path.parent, store.path, tmp_path / "none"
    both, one = [store.path, other.path], [store.path]
    found = [[each.path for each in find_stores(level)] for level in levels]
    assert found == [both, both, one, one, []]
