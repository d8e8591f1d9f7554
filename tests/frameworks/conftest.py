import psutil
import pytest

from tests.frameworks.providers import serving


@pytest.fixture(autouse=True)
def scratch_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


@pytest.fixture
def offline():
    """Other people's agents run only where they can reach nothing but our mocks."""
    interfaces = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    assert interfaces == ["lo"], "run these tests with .ci/checks/frameworks.sh"


@pytest.fixture
def provider(offline, monkeypatch):
    with serving() as provider:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        for name in ("ANTHROPIC", "GOOGLE", "OPENAI"):
            monkeypatch.setenv(f"{name}_API_KEY", "not-a-key")
        yield provider
