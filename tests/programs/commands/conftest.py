import functools
import json

import pytest

from nursery_guard._programs.commands import command as _command
from nursery_guard.commands import run_coding_agent
from tests.programs.commands.programs import PRICES, VARIABLE


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    for name, seconds in {"LINGER": 0.02, "GRACE": 0.05, "GRACE_PER_LEVEL": 0}.items():
        monkeypatch.setattr(_command, name, seconds)


@pytest.fixture
def playing(tmp_path):
    """An agent whose program notes its arguments and input, prints these rows, and does `then`."""

    def agent(cli, rows, then="exit 0", **options):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "stream").write_text("\n".join(lines) + "\n")
        script = f'printf "%s\\n" "$@" >args; cat >prompt; cat stream; {then}'
        command = ["sh", "-c", script, "-"]
        options = {"cli": cli, "command": command, "cwd": tmp_path, "prices": PRICES} | options
        return functools.partial(run_coding_agent, **options)

    return agent
