"""docs/experiments.md, cell by cell, in a real Jupyter kernel."""

import json

import pytest

from tests.app.sweeps.squares import LOOP_AGENT, READING, SDK_AGENT, SWEEP, USD_EACH, respond
from tests.frameworks.notebooks import open_notebook

pytestmark = pytest.mark.integration

QUESTIONS = 12


def last_line(notebook, code):
    """Run the sweep's cell, which must show its table and its plot."""
    notebook.shown.clear()
    line = notebook.run(code).rpartition("\r")[2].strip()
    table, plot = notebook.shown
    assert "<table" in table["text/html"]
    assert plot["image/png"]
    return line


def check_experiment(notebook, biller, requests_by_depth):
    biller.bodies.clear()
    requests = QUESTIONS * sum(requests_by_depth)
    dollars = f"${requests * USD_EACH:.4f}"
    offline = SWEEP.replace("**options", "offline=True, **options")
    for code, paid, replayed in [(SWEEP, dollars, "$0.0000"), (offline, "$0.0000", dollars)]:
        line = last_line(notebook, code)
        assert line.startswith(f"36 of 36 done, 0 failed, {paid} paid, {replayed} replayed, in ")
        assert len(biller.bodies) == requests

        summary = json.loads(notebook.run("print(summary.reset_index().to_json())"))
        assert list(summary["depth"].values()) == [1, 2, 3]
        assert list(summary["score"].values()) == pytest.approx([1 / 3, 2 / 3, 1])
        costs = [count * USD_EACH for count in requests_by_depth]
        assert list(summary["usd"].values()) == pytest.approx(costs)
        counts = notebook.run("print(table.requests.tolist()[:3], table.subagents.tolist()[:3])")
        assert counts == f"{requests_by_depth} [0, 2, 6]\n"


def test_the_experiment_runs_and_replays_on_the_sdk_and_on_our_loop(biller):
    assert len([line for line in SWEEP.splitlines() if line]) <= 12
    biller.failure = respond
    with open_notebook() as notebook:
        assert notebook.run(SDK_AGENT) == ""
        check_experiment(notebook, biller, [1, 3, 7])
        assert notebook.run(LOOP_AGENT) == ""
        check_experiment(notebook, biller, [1, 4, 10])
        assert notebook.run(READING).count('{"number": ') >= QUESTIONS * 22
