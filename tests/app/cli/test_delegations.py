import json
import sys

import pytest

from nursery_guard._app.cli import main
from nursery_guard.store import Store
from tests.delegation.store.samples import AWKWARD, ID, done, no_descriptors_left


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return Store(project="project", session="one")


def test_list_shows_each_session(run, store):
    assert run("delegations", "list") == (0, "No delegations.\n", "")
    store.create(done(status="timeout", partial=True))
    assert run("delegations", "list")[1].splitlines() == [
        str(store.path),
        "ID               Status             Unread  Agent       Started (UTC)     "
        "Title            Summary",
        "calm-teal-heron  timeout (partial)  yes     researcher  2026-03-04 10:15  "
        "Caches compared  SQLite suits one process.",
    ]


def test_list_reports_a_damaged_file_after_the_rest(run, store):
    store.create(done())
    (store.path / "a-b-c.md").touch()
    status, out, err = run("delegations", "list", "--store", store.path.parent, "--json")
    assert (status, [each["id"] for each in json.loads(out)]) == (1, [ID])
    assert err == f"nursery-guard: {store.path}/a-b-c.md: the file is empty\n"


def test_read_gives_a_pipe_the_exact_result_and_leaves_it_unread(store, capsysbinary):
    store.create(done(), AWKWARD)
    assert main(["delegations", "read", f"ref:{ID}"]) == 0
    assert capsysbinary.readouterr() == (AWKWARD.encode("utf-8", "surrogatepass"), b"")
    assert store.read(ID)[0].unread


def test_read_gives_a_terminal_nothing_to_act_on(run, store, monkeypatch):
    store.create(done(), "a\tb\r\n\x1b[2J\rc\x9b")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("delegations", "read", ID) == (0, "a\tb\n\\x1b[2J\\rc\\x9b\n", "")


def test_read_says_that_work_is_partial(run, store):
    store.create(done(status="error", partial=True, error="it broke"), "half")
    warning = "nursery-guard: warning: this is partial work (error: it broke)\n"
    assert run("delegations", "read", ID) == (0, "half", warning)


def test_read_as_json_has_the_header_and_the_result(run, store):
    store.create(done(), AWKWARD)
    assert json.loads(run("delegations", "read", ID, "--json")[1]) == {
        "id": ID,
        "title": "Caches compared",
        "description": "SQLite suits one process.",
        "agent": "researcher",
        "status": "complete",
        "session": "ses_1",
        "started": "2026-03-04T10:15:00.000Z",
        "completed": "2026-03-04T10:17:30.250Z",
        "partial": False,
        "error": None,
        "unread": True,
        "path": str(store.path / f"{ID}.md"),
        "result": AWKWARD,
    }


def test_an_id_in_two_sessions_needs_a_narrower_store(run, store):
    other = Store(project="project", session="two")
    store.create(done(), "one")
    other.create(done(), "two")
    status, out, err = run("delegations", "read", ID)
    assert (status, out) == (1, "")
    assert all(str(each) in err for each in ("in 2 sessions", store.path, other.path))
    assert run("delegations", "read", ID, "--store", other.path) == (0, "two", "")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["read", "../x"], "'../x' is not a delegation id"),
        (["read", ID], f"no delegation with the id {ID}"),
        (["list", "--store", "no/such"], "no/such is not a folder"),
    ],
)
def test_a_fault_is_one_line_and_status_1(run, store, args, cause):
    status, out, err = run("delegations", *args)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize("action", [["list"], ["read", ID]], ids=["list", "read"])
def test_running_out_of_descriptors_is_one_true_line(run, store, action):
    store.create(done())
    assert run("delegations", *action)[0] == 0  # which also imports all that it needs
    with no_descriptors_left():
        status, out, err = run("delegations", *action)
    (line,) = err.splitlines()
    assert (status, out, "Too many open files" in line) == (1, "", True)


@pytest.mark.parametrize("words", ["list", "list --json", f"read {ID}", f"read {ID} --json"])
def test_a_secret_that_was_saved_in_the_open_is_not_shown(run, store, monkeypatch, words):
    secret = "sk-live-0123456789abcdefghijklmnopqrstuvwxyz"
    texts = dict.fromkeys(("title", "description", "agent", "error"), f"a {secret}")
    store.create(done(status="error", partial=True, **texts), f"{secret} and {secret[:20]}")
    monkeypatch.setenv("ACME_API_KEY", secret)
    status, out, err = run("delegations", *words.split())
    assert (status, "[API key]" in out, "sk-live" in out + err) == (0, True, False)
