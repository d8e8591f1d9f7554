import gc
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# With NURSERY_GUARD_LONG=1, tests try more examples and more task orders.
settings.register_profile(
    "default",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.register_profile("full", settings.get_profile("default"), max_examples=100)
settings.register_profile("long", settings.get_profile("default"), max_examples=3000)
settings.load_profile("full" if os.environ.get("NURSERY_GUARD_LONG") == "1" else "default")

# The suite may itself run under a command agent, or in the background with Ctrl-C ignored.
os.environ.pop("NURSERY_GUARD_DEPTH_LEFT", None)
signal.signal(signal.SIGINT, signal.default_int_handler)

# Without cached bytecode, every Python that a test starts would compile the library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from what the imports make, which lasts the whole run.

    To search it takes a third of a second, for each full collection.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A Ctrl-C test takes `every`. Its quick case is a sample, and its slow one is exhaustive.
        if "every" in item.fixturenames and item.get_closest_marker("integration"):
            item.add_marker(pytest.mark.long)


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
