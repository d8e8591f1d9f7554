import pytest

from nursery_guard.config import ConfigError, load_config


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, name="c.toml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(name)

    return load


@pytest.fixture
def faults(load):
    """The faults of a file, each without the file's name, with which it must begin."""

    def faults(content, name="c.toml"):
        with pytest.raises(ConfigError) as caught:
            load(content, name)
        assert all(fault.startswith(f"{name}: ") for fault in caught.value.faults)
        return [fault.removeprefix(f"{name}: ") for fault in caught.value.faults]

    return faults
