import contextlib

import pytest

from tests.real_clients import sandbox


@pytest.fixture
def offline():
    """Call it with the model's script. Outside the namespaces it fails, and nothing is run."""
    with contextlib.ExitStack() as stack:
        yield lambda script: stack.enter_context(sandbox.offline_home(script))
