"""Rules about the core's own source, and about what it leaves in pickles and tracebacks."""

import ast
import traceback

import attrs
import pytest

from nursery_guard import Limits, Statistics, Usage, events, open_session, spawn_subagent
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


@pytest.mark.parametrize("name", sorted(set(events.__all__) - {"State"}))
def test_an_event_is_frozen_and_what_it_may_leave_out_is_empty(name):
    kind = getattr(events, name)
    fields = attrs.fields_dict(kind)
    assert vars(kind).get("__annotations__", {}).keys() <= fields.keys()
    assert "__attrs_attrs__" in vars(kind)
    assert all(field.kw_only for field in fields.values())
    defaults = {key: f.default for key, f in fields.items() if f.default is not attrs.NOTHING}
    del defaults["time"]
    empty = {"run": 1, "tokens": 0, "unpriced": False, "replayed": False}
    assert defaults == {key: empty.get(key) for key in defaults}


def test_statistics_can_be_built_and_compared_without_an_epoch():
    counts = {"running": 0, "live": 0, "started": 0, "monitors": 0}
    built = Statistics(**counts, own=Usage(), subtree=Usage())
    assert (built.epoch, built) == (0, attrs.evolve(built, epoch=3))
