import pytest

from nursery_guard.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "delegations", project="project", session="session")
