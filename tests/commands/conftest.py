import pytest

from nursery_guard.commands import _command
from tests.commands.programs import VARIABLE


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    for name, seconds in {"LINGER": 0.02, "GRACE": 0.05, "GRACE_PER_LEVEL": 0}.items():
        monkeypatch.setattr(_command, name, seconds)
