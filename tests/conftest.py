import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "default",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.register_profile("long", settings.get_profile("default"), max_examples=3000)
settings.load_profile("default")

# The suite may itself run under a command agent, or in the background with Ctrl-C ignored.
os.environ.pop("NURSERY_GUARD_DEPTH_LEFT", None)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def scratch_data_folder():
    """A host stores its tasks, by default in the user's own data folder."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", folder)
        yield


@pytest.fixture
def log(caplog):
    """`caplog`, with `errors()` for the exceptions logged so far."""
    caplog.errors = lambda: [record.exc_info[1] for record in caplog.records if record.exc_info]
    return caplog
