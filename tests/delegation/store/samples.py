"""Delegations for tests, and a machine that fails."""

import contextlib
import resource
from datetime import UTC, datetime
from pathlib import Path

import attrs

from nursery_guard.store import Delegation, Status

HERE = Path(__file__).parent
PLUGIN_FILE = HERE / "plugin" / "calm-teal-heron.md"
ID = "calm-teal-heron"
AWKWARD = "\n\ufeff# Not a title\r\n\r\n**Status:** error\n\n---\n\n\0 \x1b[2J é \ud800 \r \n\n"

_DONE = Delegation(
    id=ID,
    title="Caches compared",
    description="SQLite suits one process.",
    agent="researcher",
    status=Status.COMPLETE,
    session="ses_1",
    started=datetime(2026, 3, 4, 10, 15, tzinfo=UTC),
    completed=datetime(2026, 3, 4, 10, 17, 30, 250_000, tzinfo=UTC),
)


def done(**changes):
    return attrs.evolve(_DONE, **changes)


def running(**changes):
    return done(status=Status.RUNNING, completed=None, **changes)


@contextlib.contextmanager
def no_descriptors_left():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
