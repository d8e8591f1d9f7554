import io
import sys

import pyte
import pytest
import trio

from nursery_guard.sweeps import sweep
from tests.app.sweeps.test_sweep import asking, once
from tests.metering.provider import Provider


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        screen = pyte.Screen(120, 10)
        pyte.Stream(screen).feed(self.getvalue().replace("\n", "\r\n"))
        return [line.rstrip() for line in screen.display if line.strip()]


@pytest.fixture
def on_terminal(monkeypatch):
    """A function, since pytest replaces standard error once the fixtures are ready."""

    def attach():
        monkeypatch.setattr(sys, "stderr", Terminal())
        return sys.stderr

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    return attach


@once
async def test_a_terminal_shows_the_time_left_and_then_paid_and_replayed(on_terminal, tmp_path):
    ask, journal, during = asking(Provider(output=996, delay=10)), tmp_path / "journal", []

    async def fn(session, item):
        await ask(session)
        during.append(terminal.lines())
        return 1 / item

    terminal = on_terminal()
    await sweep(fn, range(3), parallel=1, journal=journal)
    assert during[1][0].startswith("0 of 3 done, 1 failed, $0.0100 paid, $0.0000 replayed, ")
    assert during[1][0].endswith("s left")

    terminal = on_terminal()
    await sweep(fn, range(9), parallel=1, journal=journal, usd=0.06)
    assert terminal.lines() == [
        "3 of 9 done, 1 failed, 5 not started, $0.0100 paid, $0.0300 replayed, in 10.0s"
    ]


@once
async def test_a_cancel_leaves_the_last_line_and_an_unknown_cost_is_not_shown_as_none(on_terminal):
    terminal = on_terminal()
    with trio.move_on_after(15):
        await sweep(asking(Provider(delay=10), model="home-made"), range(3), parallel=1)
    [line] = terminal.lines()
    assert line.startswith("1 of 3 done, 0 failed, 1 cancelled, 1 not started, at least $0.0000 ")


@once
async def test_it_is_quiet_in_a_pipe_and_when_asked(on_terminal, capsys):
    await sweep(asking(Provider()), range(3))
    assert capsys.readouterr() == ("", "")
    terminal = on_terminal()
    await sweep(asking(Provider()), range(3), progress=False)
    assert terminal.getvalue() == ""
