"""The first programs that a new user runs on a real model, against a loopback server."""

import re

import pytest

from nursery_guard.testing import Call, ScriptedModel
from tests.helpers import PROJECT, doc_examples

ADDRESS = "http://127.0.0.1:8080/v1"


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_example_gets_an_answer_through_a_subagent(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    [example] = [each for each in doc_examples(PROJECT / page) if each["elsewhere"]]
    job = {"description": "look", "prompt": "List the files", "subagent_type": "explore"}
    model = ScriptedModel({"Which": [Call("task", job), "None has."], "List": ["No files."]})
    with model.serve() as url:
        for name, text in re.findall(r'```toml title="(.+?)"\n(.*?)```', example.string, re.DOTALL):
            (tmp_path / name).write_text(text.replace(ADDRESS, url), encoding="utf-8")
        exec(example["code"].replace(ADDRESS, url), {"__name__": "__main__"})
    assert capsys.readouterr().out == "None has.\n"
    assert "No files." in model.requests[-1].last
