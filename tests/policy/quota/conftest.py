import pytest

from tests.policy.quota.servers import Server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.integration)])
def store(request, tmp_path):
    """Each kind of store, as `open_quota` takes it."""
    if request.param == "sqlite":
        return str(tmp_path / "quota.db")
    return request.getfixturevalue("server").url
