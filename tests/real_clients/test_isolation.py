import pytest

from tests.real_clients import sandbox


def test_the_real_programs_are_refused_a_machine_with_a_network(offline, monkeypatch):
    monkeypatch.setenv("NURSERY_GUARD_CLIENTS", "somewhere")
    monkeypatch.setattr(sandbox.socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(RuntimeError, match="interface other than loopback"):
        offline(lambda request: [])


def test_they_are_refused_unless_the_launcher_started_the_tests(offline, monkeypatch):
    monkeypatch.delenv("NURSERY_GUARD_CLIENTS", raising=False)
    with pytest.raises(RuntimeError, match="through tests/real_clients/isolated"):
        offline(lambda request: [])
