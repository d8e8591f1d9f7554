import io
import os
import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nursery_guard._delegation.store import delegation_file
from nursery_guard.store import DamagedFileError, Listing, Status, Store, find_stores
from tests.delegation.store.samples import AWKWARD, HERE, ID, PLUGIN_FILE, done, running

TRAPS = ["---", "\n\n---\n\n", "**ID:** a-b-c", "**Format-Version:** 2", "**Started:** x", "# "]
TRAPS += ["\\", "\r\n", "\r", "\n", "\u2028", "\0", "\ufeff", "\ud83d", "\ude00", " ", "x" * 140]
texts = st.lists(st.sampled_from(TRAPS) | st.text(max_size=5), max_size=6).map("".join)
moments = st.datetimes(timezones=st.just(UTC)).map(
    lambda moment: moment.replace(microsecond=moment.microsecond // 1000 * 1000)
)
delegations = st.builds(
    done,
    **dict.fromkeys(["title", "description", "agent", "session"], texts),
    status=st.sampled_from(Status),
    started=moments,
    completed=st.none() | moments,
    partial=st.booleans(),
    error=st.none() | texts,
    unread=st.booleans(),
)


def put(store, data, id=ID):
    store.path.mkdir(parents=True, exist_ok=True)
    (store.path / f"{id}.md").write_bytes(data)


@settings(max_examples=settings().max_examples // 2)
@given(delegations, texts)
def test_any_delegation_makes_the_round_trip(tmp_path_factory, delegation, body):
    store = Store(tmp_path_factory.mktemp("store"), session="s")
    store.create(delegation, body)
    back, same = store.read(ID)
    assert same == body
    assert store.list() == Listing((back,))
    for name in ("id", "status", "started", "completed", "partial", "unread"):
        assert getattr(back, name) == getattr(delegation, name)
    for name, width in {"title": 30, "description": 150, "agent": 200, "session": 200}.items():
        text, words = getattr(back, name), " ".join(getattr(delegation, name).split())
        assert len(text) <= width
        assert text.isprintable()
        assert text == words or len(words) >= width or not words.isprintable()
    assert (back.error is None) == (delegation.error is None)
    store.save(back, body)
    assert store.read(ID) == (back, body)
    store.save(done(), "")  # ends the claim


def test_a_stray_carriage_return_is_listed_as_it_is_read(store):
    put(store, delegation_file.render(done(), "body").replace(b"# ", b"# Stray\r", 1))
    assert store.list() == Listing((store.read(ID)[0],))


def test_the_largest_header_is_listed_without_its_body():
    wide = dict.fromkeys(["title", "description", "agent", "session", "error"], "🐦" * 5000)
    data = delegation_file.render(done(id="a-b-" + "c" * 196, partial=True, **wide), "x" * 10_000)
    assert delegation_file.read_head(io.BytesIO(data), len(data)) == delegation_file.parse(data)[0]


def test_the_version_1_sample_opens():
    (store,) = find_stores(HERE / "version-1")
    expected = {
        done(unread=False): AWKWARD,
        done(
            id="keen-jade-otter", status="timeout", partial=True, error="no end after 900 s"
        ): "half",
        done(
            id="wise-plum-wren",
            status="interrupted",
            completed=None,
            partial=True,
            description="---",
        ): "so far\n",
    }
    assert store.list() == Listing(tuple(expected))
    assert dict(store.read(each.id) for each in expected) == expected
    assert store.read_plan() == "# A plan\n"


def test_a_file_of_the_plugin_opens(store):
    shutil.copytree(PLUGIN_FILE.parent, store.path)
    delegation, body = store.read(ID)
    summary = "SQLite suits a single process best; a server adds nothing at this size."
    assert delegation == done(
        title="Cache stores compared", description=summary, session="ses_0001"
    )
    assert body == PLUGIN_FILE.read_text().split("\n---\n\n", 1)[1]


def test_the_plugin_may_write_long_text_and_no_session(store):
    title, description = "t" * 80, "one\n\n---\n\n**ID:** 7\n**Status:** fine\n" + "d" * 9000
    fields = "**Agent:** a\n**Status:** error\n**Started:** 2026-03-04T11:15:00+01:00"
    put(store, f"# {title}\n\n{description}\n\n**ID:** {ID}\n{fields}\n\n---\n\nbody".encode())
    (delegation,) = store.list().delegations
    assert (delegation.title, delegation.description) == (title, description)
    assert (delegation.session, delegation.status) == ("", Status.ERROR)
    assert delegation.started == datetime(2026, 3, 4, 10, 15, tzinfo=UTC)
    assert store.read(ID) == (delegation, "body")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_saved_again_by_an_editor_reads_the_same(store, encoding, newline):
    body = "één\n\n---\n\ntwo\n"
    put(
        store,
        delegation_file.render(done(), body).decode().replace("\n", newline).encode(encoding),
    )
    assert store.read(ID) == (done(), body)
    assert store.list() == Listing((done(),))


def test_spaces_that_an_editor_adds_or_trims_are_no_damage(store):
    data = delegation_file.render(done(), "one  \ntwo\n")
    put(store, data.replace(b"  \n", b"\n").rstrip())
    assert store.read(ID) == (done(), "one\ntwo")
    put(store, b"\n" + data.replace(b"\n", b" \t\n"))
    assert store.read(ID) == (done(), "one   \t\ntwo \t\n")


def test_a_file_cut_anywhere_is_damaged(store):
    data = delegation_file.render(running(), "één two")
    for size in range(len(data)):
        put(store, data[:size])
        assert (store.list().delegations, len(store.list().damaged)) == ((), 1)
        with pytest.raises(DamagedFileError):
            store.read(ID)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"Version:** 1", b"Version:** 2", "line 11: the format version is '2'.*upgrade"),
        (b"** complete", b"** \x1b[2J", r"line 7: Status is .*x1b.*not one of registered"),
        (b"10:15:00.000Z", b"10:15:00", "line 9: Started is .*not a time"),
        (b"2026-03-04T10:15:00.000Z", b"0001-01-01T00:00+05:00", "not a time"),
        (b"**Agent:** researcher\n", b"", "no ..Agent:.. line"),
        (b"**Agent:** ", b"", "line 6: expected"),
        (b"**Session:**", b"**Status:**", "line 8: Status is given twice"),
        (b"**ID:**", b"**Id:**", "no ..ID:.. line"),
        (b"**Bytes:** ", b"**Bytes:** -", "not a count"),
        (b"calm-teal", b"calm-blue", "not the file's name"),
        (b"# Caches", b"Caches", "does not start with a title"),
        (b"SQLite", b"\xe9", "line 3: not UTF-8"),
        pytest.param(b"SQLite", b"\n" * 200_000, "limit of 100,000", id="endless"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause_and_the_rest_list(store, old, new, cause):
    store.create(done(id="a-b-c"))
    put(store, delegation_file.render(done(), "body").replace(old, new))
    with pytest.raises(DamagedFileError, match=f"{ID}.md: .*{cause}") as caught:
        store.read(ID)
    assert store.list() == Listing((done(id="a-b-c"),), (str(caught.value),))


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file_is_damage_and_does_not_hang(store, make):
    store.path.mkdir(parents=True)
    make(store.path / f"{ID}.md")
    assert store.list().damaged == (f"{store.path / ID}.md: not a regular file",)
