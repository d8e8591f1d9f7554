import pytest

from nursery_guard.store import Store
from tests.delegation.plan import SAMPLE, cite, edited

VALID = "Valid: in-progress, phase 2, 2/4 tasks done\nCurrent: 2.1 Write the cache layer\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "plan.md"
    path.write_bytes(SAMPLE.encode())
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_valid_plan_is_summed_up(run, file, encoding):
    file.write_bytes(edited("\n", "\r\n").encode(encoding))
    assert run("plan", "check", file) == (0, VALID, "")


def test_each_fault_names_the_file_and_line(run, file):
    file.write_bytes(edited("2.2", "3.2").replace("03-04", "13-04").encode())
    status, out, err = run("plan", "check", file)
    assert (status, out) == (1, "")
    assert [line.split(": ")[1:3] for line in err.splitlines()] == [
        [str(file), "line 4"],
        [str(file), "line 24"],
    ]


def test_a_warning_is_no_failure_and_the_plan_cannot_drive_the_terminal(run, file):
    file.write_bytes(edited("COMPLETE", "IN PROGRESS").replace("Write", "\x1b[2J").encode())
    status, out, err = run("plan", "check", file)
    assert (status, out) == (0, VALID.replace("Write", r"\x1b[2J"))
    assert err == f"nursery-guard: warning: {file}: line 22: phases 1 and 2 are both in progress\n"


@pytest.mark.parametrize("level", ["store", "store/p", "store/p/s"])
def test_citations_are_looked_up_at_any_level_of_a_store(run, file, tmp_path, level):
    (tmp_path / level).mkdir(parents=True)
    status, _, err = run("plan", "check", file, "--store", tmp_path / level)
    assert (status, err.count("names no delegation")) == (1, 2)
    cite(Store(tmp_path / "store", project="p", session="s"))
    assert run("plan", "check", file, "--store", tmp_path / level) == (0, VALID, "")


def test_what_cannot_be_read_is_named(run, file, tmp_path):
    missing = tmp_path / "missing"
    for args in ([missing], [file, "--store", missing]):
        status, _, err = run("plan", "check", *args)
        assert status == 1
        assert str(missing) in err
    file.write_bytes(b"---\n\xff")
    status, _, err = run("plan", "check", file)
    assert status == 1
    assert f"{file}: line 2: not UTF-8" in err


@pytest.mark.parametrize("around", ["Write", "Phase 2"], ids=["summary", "fault"])
def test_a_secret_in_the_plan_is_not_shown(run, file, monkeypatch, around):
    monkeypatch.setenv("ACME_API_KEY", secret := "sk-live-0123456789abcdef")
    file.write_bytes(edited(around, f"{around} {secret}").encode())
    _, out, err = run("plan", "check", file)
    assert ("[API key]" in out + err, "sk-live" in out + err) == (True, False)
