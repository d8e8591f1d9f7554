"""The live view, as a terminal emulator shows it."""

import io

import pyte
import pytest
import trio

from nursery_guard import Limits, open_session, start_subagent
from nursery_guard.approval import ask_to_start, set_approver
from nursery_guard.live import open_live_view
from tests.helpers import forever, scheduled, sleep


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        screen = pyte.Screen(60, 12)
        pyte.Stream(screen).feed(self.getvalue().replace("\n", "\r\n"))
        assert not screen.cursor.hidden
        return [line.rstrip() for line in screen.display if line.strip()]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "60", "LINES": "12"}.items():
        monkeypatch.setenv(name, value)
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@scheduled(count=1)
async def test_it_shows_the_tree_as_it_runs_folds_it_and_leaves_nothing():
    terminal = Terminal()
    async with (
        open_live_view(terminal) as view,
        open_session(Limits(breadth=50), observers=[view]) as root,
    ):
        start_subagent(root, sleep, 3, name="tides").session.charge(0.5, 7)
        await trio.sleep(2.05)
        assert terminal.lines() == [
            "root running 2.0s · subtree 7 tokens, $0.5000",
            "└─ tides running 2.0s · 7 tokens, $0.5000",
            "agents 1/50 · monitors 0/3 · 199 of 200 starts left",
        ]
        for _ in range(40):
            start_subagent(root, sleep, name="\x1b[2J" + "長" * 90)
        await trio.sleep(0.1)
        lines = terminal.lines()
        assert (len(lines), lines[0][:4], "+32 folded" in lines[0]) == (11, "root", True)
    assert terminal.lines() == []
    assert "\x1b[2J" not in terminal.getvalue()


@scheduled(count=2)
async def test_it_gives_way_to_a_question_and_comes_back_below_it():
    terminal = Terminal()

    async def approver(request):
        terminal.write("May I? ")
        await trio.sleep(1)
        assert terminal.lines() == ["May I?"]
        terminal.write("yes\n")
        return "Allow once"

    async with (
        open_live_view(terminal) as view,
        open_session(Limits(breadth=1), observers=[view]) as root,
    ):
        set_approver(root, approver)
        start_subagent(root, forever)
        await trio.sleep(1)
        await ask_to_start(root, lambda session, _: forever(session), "Over-limit reason: x\ny")
        await trio.sleep(1)
        assert terminal.lines()[0] == "May I? yes"
        assert terminal.lines()[-1].startswith("agents 2/1")
        root.cancel()
    assert terminal.lines() == ["May I? yes"]


@pytest.mark.parametrize(
    ("file", "variables", "drawn", "coloured"),
    [
        (Terminal, {}, True, True),
        (Terminal, {"NO_COLOR": "1"}, True, False),
        (Terminal, {"TERM": "dumb"}, False, False),
        (io.StringIO, {"FORCE_COLOR": "1"}, False, False),
    ],
)
async def test_colour_and_pipes(file, variables, drawn, coloured, monkeypatch, autojump_clock):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    file = file()
    async with open_live_view(file) as view, open_session(observers=[view]) as root:
        start_subagent(root, sleep)
    assert (bool(file.getvalue()), "32m" in file.getvalue()) == (drawn, coloured)


async def test_an_error_leaves_unwrapped_and_a_print_for_a_pipe_reaches_it(autojump_clock, capsys):
    terminal = Terminal()
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_live_view(terminal) as view, open_session(observers=[view]):
            await trio.sleep(1)
            print("result")
            raise KeyError
    assert (terminal.lines(), capsys.readouterr().out) == ([], "result\n")


async def test_a_terminal_that_goes_away_does_not_stop_the_tree(autojump_clock):
    terminal = Terminal()
    async with open_live_view(terminal) as view, open_session(observers=[view]) as root:
        child = start_subagent(root, sleep, 2, "done")
        await trio.sleep(1)
        terminal.close()
    assert await child.result() == "done"
