import threading

import pytest


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    assert [each.name for each in threading.enumerate() if each.name.startswith("asyncio")] == []
