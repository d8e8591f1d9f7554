import importlib.metadata
import json
import os
import select
import subprocess
import sys

import pytest

from nursery_guard._app.cli import main


@pytest.fixture
def trace(tmp_path, capsys):
    for folder in ("a/x", "b"):
        (tmp_path / "top" / folder).mkdir(parents=True)
    path = tmp_path / "trace.jsonl"
    assert main(["demo", str(tmp_path / "top"), "--depth", "2", "--trace", str(path)]) == 0
    capsys.readouterr()
    return path


def view(capsys, *args, status=0):
    assert main(["view", *map(str, args)]) == status
    return capsys.readouterr()


def test_a_trace_as_text_as_data_and_as_a_page(trace, capsys, tmp_path):
    out, err = view(capsys, trace)
    for part in ("├─ a completed", "depth    2 of 2", "Depth limit", "By model", "The chain"):
        assert part in out
    assert (err, "\x1b" in out) == ("", False)
    assert "(+2 folded)" in view(capsys, trace, "--rows", 1).out

    data = json.loads(view(capsys, trace, "--json").out)
    root, a, b = data["sessions"]
    assert (a["name"], b["name"], a["parent_id"], root["start"]) == ("a", "b", root["id"], 0)
    assert (data["peaks"]["tree"], data["refusals"]) == ({"peak": 2, "limit": 200}, {"depth": 1})
    assert (data["critical_chain"][0]["id"], data["seconds"]) == (root["id"], root["end"])
    assert (data["models"][0]["runs"], data["faults"]) == (2, [])

    assert view(capsys, trace, "--html", tmp_path / "out.html") == ("", "")
    assert root["id"] in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_what_is_missing_from_a_trace_is_said(trace, capsys):
    lines = trace.read_bytes().splitlines(keepends=True)
    lost = json.loads(lines[-1]) | {"kind": "events_lost", "count": 7}
    trace.write_bytes(b"".join([*lines[1:-1], json.dumps(lost).encode(), b"\n", lines[-1][:30]]))
    out, err = view(capsys, trace)
    assert "a completed" in out
    assert "which is missing" in err
    assert "7 events were lost" in err
    trace.write_bytes(lines[0])
    assert "ends before its tree does" in view(capsys, trace).err
    trace.write_bytes(b"")
    assert view(capsys, trace) == ("", "nursery-guard: warning: the trace has no events\n")


def test_bad_input_is_one_line_and_overwrites_nothing(trace, capsys, tmp_path):
    before = trace.read_bytes()
    assert "would overwrite" in view(capsys, trace, "--html", trace, status=1).err
    assert "No such file" in view(capsys, tmp_path / "none", status=1).err
    (config := tmp_path / "c.toml").write_text("[limits]\n")
    assert main(["demo", "--config", str(config), "--trace", str(config)]) == 1
    assert main(["demo", "--trace", str(tmp_path / "none" / "t")]) == 1
    assert (trace.read_bytes(), config.read_text()) == (before, "[limits]\n")
    capsys.readouterr()
    trace.write_bytes(b"\n\nnonsense\n" + before)
    (line,) = view(capsys, trace, status=1).err.splitlines()
    assert "line 3" in line


@pytest.mark.integration
def test_following_shows_a_growing_trace_and_the_run_that_replaces_it(trace, tmp_path):
    pty = pytest.importorskip("pty")
    whole = trace.read_bytes()
    cut = whole.index(b'"b"')
    trace.unlink()
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "nursery_guard", "view", trace, "--follow"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}

    def see(text):
        screen = b""
        while text not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 4096)

    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.PIPE, env=environment
    ) as process:
        try:
            see(b"waiting for")
            trace.write_bytes(whole[:cut])
            see(b"199 of 200 starts left")
            with trace.open("ab") as file:
                file.write(whole[cut:-20])
            see(b"198 of 200 starts left")
            assert main(["demo", str(tmp_path / "top"), "--trace", str(trace)]) == 0
            out = process.communicate(timeout=60)[0].decode()
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert (process.returncode, "tree     3 of 200" in out) == (0, True)


def test_the_demo_draws_its_tree_live_on_a_terminal(tmp_path):
    ours, theirs = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "nursery_guard", "demo", tmp_path]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            while b"Total: " not in screen:
                assert select.select([ours], [], [], 60)[0], screen
                screen += os.read(ours, 4096)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert screen.index(b"200 of 200 starts left") < screen.index(b"Peaks against")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"{importlib.metadata.version('nursery-guard')}\n"
