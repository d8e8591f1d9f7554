import pytest

from nursery_guard._app.cli import main


@pytest.fixture
def run(capsys):
    """Run the command in this process, and give its status, output and errors."""

    def run(*args):
        return main(list(map(str, args))), *capsys.readouterr()

    return run
