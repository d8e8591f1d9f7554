"""Rules about the core's own source, and about what it leaves in pickles and tracebacks."""

import ast
import traceback

import attrs
import pytest

from nursery_guard import Limits, open_session, spawn_subagent
from nursery_guard._core.run import Run
from tests.helpers import PROJECT, scheduled, sleep

NAMES_FOR_A_RUN = {"run", "_run", "child", "spawner", "waiter", "target", "before", "each", "top"}


def test_only_one_file_changes_a_run():
    fields, writers = set(attrs.fields_dict(Run)), set()
    for path in (PROJECT / "nursery_guard" / "_core").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                owner = ast.unparse(node.value).rpartition(".")[2]
                is_run = owner in NAMES_FOR_A_RUN or (owner, path.stem) == ("self", "root")
                if is_run and node.attr in fields:
                    writers.add(path.name)
    assert writers == {"run.py"}


@scheduled(count=1)
async def test_a_traceback_shows_the_public_path():
    async with open_session(Limits(depth=1)) as root:
        with pytest.raises(Exception, match="Depth") as caught:
            await spawn_subagent(root, sleep)
    [line] = traceback.format_exception_only(caught.value)
    assert line.startswith("nursery_guard.DepthLimitError: Depth limit")
    assert repr(type(root)) == "<class 'nursery_guard.RootSession'>"


@scheduled(count=1)
async def test_a_session_shows_its_state_and_its_trees_settings():
    async with open_session(stop_grace=7) as root:
        assert (root.state, root.stop_grace, root.statistics().epoch) == ("running", 7, 0)
        root.reset_started()
    assert (root.state, root.statistics().epoch) == ("completed", 1)
