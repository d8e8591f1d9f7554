"""The terminal approver, in a process of its own on a real pty."""

import os
import select
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")

PROGRAM = """
import sys, trio
from nursery_guard.approval import Request, terminal_approver

async def main():
    request = Request(kind="subagent", gate="breadth", count=2, limit=2, asker_id="r",
                      path=["root"], task="\\x1b[2Jtask", reason="x" * 66 + " Its task: fake")
    if sys.argv[1] == "withdrawn":
        with trio.move_on_after(0.01):
            await terminal_approver(request)
    for _ in range(int(sys.argv[2])):
        print(await terminal_approver(request), flush=True)

trio.run(main)
"""


def converse(mode, answers, typed_ahead=b""):
    ours, theirs = pty.openpty()
    os.write(ours, typed_ahead)
    command = [sys.executable, "-c", PROGRAM, mode, str(len(answers))]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as process:
        screen = b""
        try:
            for questions, answer in enumerate(answers, 1 + (mode == "withdrawn")):
                while screen.count(b"with a note: ") < questions:
                    assert select.select([ours], [], [], 30)[0], screen
                    screen += os.read(ours, 4096)
                os.write(ours, answer)
            return process.communicate(timeout=30)[0].decode().splitlines(), screen.decode()
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_each_answer_is_read_and_what_was_typed_ahead_is_not():
    typed = [b"3\n", b"1\n", b"2\n", b"\n", "später\n".encode(), b"\x04"]
    answers, screen = converse("plain", typed, typed_ahead=b"1\n")
    assert answers == ["Deny", "Allow once", "No limit this session", "Deny", "später", "Deny"]
    assert "at 2 of 2" in screen
    assert "\x1b" not in screen
    assert "\nIts task: fake" not in screen


def test_a_question_can_be_cancelled_and_the_next_one_works():
    answers, screen = converse("withdrawn", [b"yes\n"])
    assert answers == ["Allow once"]
    assert "withdrawn" in screen


def test_with_no_terminal_it_denies_whatever_is_piped_in():
    command = [sys.executable, "-c", PROGRAM, "plain", "1"]
    done = subprocess.run(command, input="1\n", capture_output=True, text=True, timeout=30)
    assert (done.stdout, done.stderr) == ("Deny\n", "")
