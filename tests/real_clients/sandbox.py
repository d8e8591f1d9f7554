"""The only way in which these tests run the real programs: cut off, and with nothing of the user's.

`tests/real_clients/isolated` makes the namespaces. `offline_home` checks that it has, and makes the
scratch home and the environment.
"""

import contextlib
import json
import os
import socket
import tempfile
import time
from pathlib import Path
from unittest import mock

import attrs

from tests.real_clients import model_apis

PROGRAMS = ["claude", "codex", "opencode"]
ALLOW_SHELL = {
    "claude": ["--permission-mode", "default", "--allowedTools", "Bash"],
    "codex": ["--skip-git-repo-check", "--sandbox", "danger-full-access"],
    "opencode": [],
}

_SWITCHES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_SHARE": "1",
    "npm_config_fetch_retries": "0",  # or a second opencode waits while the first one retries
}
_CODEX_CONFIG = """\
model = "scripted"
model_provider = "loopback"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false

[model_providers.loopback]
name = "loopback"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "LOOPBACK_API_KEY"
"""


def check_isolation():
    """Raise unless there is no network but loopback, and no process but this run's own."""
    advice = "run this through tests/real_clients/isolated, as .ci/checks/clients.sh does"
    if "NURSERY_GUARD_CLIENTS" not in os.environ:
        raise RuntimeError(f"NURSERY_GUARD_CLIENTS is not set: {advice}")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError(f"there is a network interface other than loopback: {advice}")
    if b"isolated-init" not in Path("/proc/1/cmdline").read_bytes():
        raise RuntimeError(f"this is not a process namespace of its own: {advice}")


@attrs.frozen
class Home:
    path: Path
    billed: list
    """The requests that the model has answered."""

    @property
    def project(self):
        return self.path / "project"

    @property
    def codex_config(self):
        return self.path / ".codex/config.toml"

    @property
    def opencode_config(self):
        return self.project / "opencode.json"

    @contextlib.contextmanager
    def opencode_settings(self):
        """Change them in the block."""
        settings = json.loads(self.opencode_config.read_text())
        yield settings
        self.opencode_config.write_text(json.dumps(settings))


@contextlib.contextmanager
def offline_home(script):
    """Serve the scripted model, and replace this process's whole environment, for the block."""
    check_isolation()
    billed = []
    with tempfile.TemporaryDirectory() as folder, model_apis.serve(script, billed) as url:
        home = Home(Path(folder), billed)
        for each in (home.project, home.codex_config.parent, home.path / "tmp"):
            each.mkdir()
        home.codex_config.write_text(_CODEX_CONFIG.format(url=url))
        home.opencode_config.write_text(json.dumps(_opencode_config(url)))
        environment = {
            "NURSERY_GUARD_CLIENTS": os.environ["NURSERY_GUARD_CLIENTS"],
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "TMPDIR": str(home.path / "tmp"),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "sk-ant-made-up-for-tests",
            "LOOPBACK_API_KEY": "made-up-for-tests",
            "MCP_TIMEOUT": "120000",
            **_SWITCHES,
        }
        with mock.patch.dict(os.environ, environment, clear=True):
            yield home


def _opencode_config(url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "made-up-for-tests"},
        "models": {"scripted": {"cost": {"input": 2, "output": 10, "cache_read": 1}}},
    }
    return {
        "autoupdate": False,
        "share": "disabled",
        "model": "loopback/scripted",
        "enabled_providers": ["loopback"],
        "provider": {"loopback": provider},
    }


def other_processes():
    """The command line of each live process in the namespace, but for this one and its init."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it may have just gone
            words = (folder / "cmdline").read_text(errors="replace")  # a zombie has none
            if words and int(folder.name) not in (1, os.getpid()):
                found.append(words.replace("\0", " ").strip())
    return found


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it never came true, beside {other_processes()}"
        time.sleep(0.05)
