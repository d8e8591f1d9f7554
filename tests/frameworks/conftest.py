import psutil
import pytest

from tests.frameworks.providers import serving
from tests.metering.provider import Provider


@pytest.fixture(autouse=True)
def scratch_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


@pytest.fixture
def offline():
    """Other people's agents run only where they can reach nothing but our mocks."""
    interfaces = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    assert interfaces == ["lo"], "run these tests with .ci/checks/frameworks.sh"


def point_at(url, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    for name in ("ANTHROPIC", "GOOGLE", "OPENAI"):
        monkeypatch.setenv(f"{name}_API_KEY", "not-a-key")


@pytest.fixture
def provider(offline, monkeypatch):
    """A model that delegates."""
    with serving() as provider:
        point_at(provider.url, monkeypatch)
        yield provider


@pytest.fixture
def biller(offline, monkeypatch):
    """A model that only answers, and keeps its own bill."""
    biller = Provider()
    with biller.serve() as url:
        point_at(url, monkeypatch)
        yield biller
