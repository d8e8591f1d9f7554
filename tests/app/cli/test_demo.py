import builtins
import os
import random
import signal
import subprocess
import sys

import pytest

from nursery_guard import open_session, spawn_subagent
from nursery_guard._app.cli import demo
from nursery_guard.events import Progress
from tests.helpers import cli, of_kind


@pytest.fixture
def folder(tmp_path):
    rng, folders = random.Random(1), [tmp_path]
    for number in range(60):
        folders.append(rng.choice(folders) / f"d{number}")
        folders[-1].mkdir()
        (folders[-1] / "f").write_text("line\n" * rng.randrange(9) + rng.choice(["", "end"]))
    return tmp_path


def plain_walk(top):
    files = [path for path in top.rglob("f") if not path.is_symlink()]
    lines = sum(len(path.read_text().splitlines()) for path in files)
    return f"Total: {len(files)} files, {lines} lines"


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--depth 10", "tree     60 of 200"),
        ("--breadth 1", "such as: Breadth limit reached: you have 1 of 1"),
        ("--tree 7", "tree     7 of 7"),
        ("--depth 1", "depth    60, such as: Depth limit"),
        ("--breadth 2 --tree 20 --depth 3", "depth    3 of 3"),
    ],
)
def test_totals_equal_a_plain_walk_whatever_the_limits(run, folder, flags, shown):
    status, out, _ = run("demo", folder, *flags.split())
    assert status == 0
    assert out.splitlines()[-2:] == ["Slots still held: 0", plain_walk(folder)]
    assert shown in out


def test_a_config_sets_the_capacity_and_flags_override_its_limits(run, folder, monkeypatch):
    file, working = folder / "c.json", []

    async def watched(session, top, survey=demo.survey):
        working.append(session.capacity.statistics().in_use)
        return await survey(session, top)

    monkeypatch.setattr(demo, "survey", watched)
    file.write_text('{"background_task": {"maxBackgroundAgents": 1, "maxDepth": 1, "x": 0}}')
    status, out, err = run("demo", folder, "--config", file, "--depth", 3)
    assert (status, max(working)) == (0, 1)
    assert "depth    3 of 3" in out
    assert "Total: 61 files" in out
    assert err == f"nursery-guard: warning: {file}: background_task.x: unknown key, ignored\n"


def test_a_faulty_config_stops_it_before_it_starts(run, tmp_path):
    (tmp_path / "c.toml").write_text("limits.tree = 0")
    status, out, err = run("demo", tmp_path, "--config", tmp_path / "c.toml")
    assert (status, out) == (1, "")
    assert "limits.tree: must be" in err


async def test_the_survey_sends_heartbeats_even_within_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_PULSE_SECONDS", 0)
    (tmp_path / "big").write_bytes(bytes(5 << 20))
    events = []
    async with open_session(observers=[events.append]) as root:
        await spawn_subagent(root, demo.survey, tmp_path)
    assert len(of_kind(events, Progress)) >= 5


def test_loops_pipes_and_unreadable_files_are_survived(run, tmp_path, monkeypatch):
    odd = tmp_path / "[red]\x1b[2J\udcff"
    odd.mkdir()
    (odd / "loop").symlink_to(tmp_path)
    (odd / "self").symlink_to("self")
    os.mkfifo(odd / "pipe")
    (odd / "secret").write_text("x\n")
    (odd / "plain").write_text("x\ny\n")

    def guarded_open(path, *args, real=open, **options):  # the superuser can read anything
        if str(path).endswith("secret"):
            raise PermissionError
        return real(path, *args, **options)

    monkeypatch.setattr(builtins, "open", guarded_open)
    _, out, _ = run("demo", tmp_path)
    assert "Total: 2 files, 2 lines (1 could not be read)" in out
    assert r"[red]\x1b[2J\udcff completed" in out


@pytest.mark.integration
def test_a_fault_is_one_clear_line(run, tmp_path):
    done = cli("demo", "nowhere", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "nursery-guard: cannot survey 'nowhere': No such file or directory\n"
    assert run("demo", "--breadth", 0)[2] == "nursery-guard: --breadth must be at least 1, not 0\n"


INTERRUPTIBLE = """
import sys
from nursery_guard._app.cli import main
sys.addaudithook(lambda name, args: name == "open" and str(args[0]).endswith("endless")
                 and print("reading", file=sys.stderr, flush=True))
sys.exit(main(["demo", sys.argv[1]]))
"""


@pytest.mark.integration
def test_ctrl_c_ends_it_cleanly(tmp_path):
    (tmp_path / "sub").mkdir()
    with open(tmp_path / "sub" / "endless", "wb") as sparse:
        sparse.truncate(1 << 37)
    command = [sys.executable, "-c", INTERRUPTIBLE, tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stderr.readline() == "reading\n"
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    (tmp_path / "sub" / "endless").unlink()
    assert (process.returncode, err) == (130, "nursery-guard: interrupted\n")
    assert "sub cancelled" in out
    assert out.endswith("Slots still held: 0\n")


def test_the_default_folder_leaves_out_what_is_not_the_standard_library(run, tmp_path, monkeypatch):
    for name in ("json", "json/__pycache__", "__pycache__", "site-packages", "site-packages/x"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "f").write_text("line\n")
    monkeypatch.setattr(demo.sysconfig, "get_path", {"stdlib": str(tmp_path)}.get)
    assert run("demo")[1].endswith("Total: 1 files, 1 lines\n")
    assert run("demo", "--depth", 1)[1].endswith("Total: 1 files, 1 lines\n")
    assert run("demo", tmp_path)[1].endswith("Total: 5 files, 5 lines\n")


def test_the_deadlock_demo_shows_the_cycle_and_then_the_finished_tree(run, tmp_path):
    status, out, err = run("demo", "--deadlock", "--trace", tmp_path / "trace.jsonl")
    naive, ours = out.split("Under nursery_guard")
    assert (status, err) == (0, "")
    assert "root.1 holds a slot, and waits for root.1.1" in naive
    assert "root.1.1 waits for a slot, held by root.1 and root.2" in naive
    assert "Deadlock" in naive
    assert ours.count("parent completed") == ours.count("child completed") == 2
    assert ours.endswith("Slots still held: 0\nFinished: L2, L2, L3, L3\n")
    assert "root.2.1" in (tmp_path / "trace.jsonl").read_text()


@pytest.mark.parametrize("extra", [["."], ["--breadth", 1], ["--config", "c.toml"]])
def test_the_deadlock_demo_refuses_what_it_would_ignore(run, extra):
    status, out, err = run("demo", "--deadlock", *extra)
    assert (status, out) == (1, "")
    assert "--deadlock runs a fixed tree" in err
