"""The first program that a new user runs on a real model, against a loopback server."""

import re

from nursery_guard.testing import Call, ScriptedModel
from tests.helpers import PROJECT, doc_examples

ADDRESS = "http://127.0.0.1:8080/v1"


def test_the_example_gets_an_answer_through_a_subagent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    examples = doc_examples(PROJECT / "docs/tutorial.md")
    [example] = [each for each in examples if each["elsewhere"] == "tests/test_first_steps.py"]
    job = {"description": "look", "prompt": "List the files", "subagent_type": "explore"}
    model = ScriptedModel({"Which": [Call("task", job), "None has."], "List": ["No files."]})
    with model.serve() as url:
        for name, text in re.findall(r'```toml title="(.+?)"\n(.*?)```', example.string, re.DOTALL):
            (tmp_path / name).write_text(text.replace(ADDRESS, url), encoding="utf-8")
        exec(example["code"].replace(ADDRESS, url), {"__name__": "__main__"})
    assert capsys.readouterr().out == "None has.\n"
    assert "No files." in model.requests[-1].last
