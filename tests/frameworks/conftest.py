import pytest


@pytest.fixture(autouse=True)
def scratch_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
