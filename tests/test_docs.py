"""The documents are true: their programs run, and print what they say."""

import re

import pytest

from nursery_guard.config import load_config
from nursery_guard.plan import parse_plan
from tests.helpers import PAGES, PROJECT, doc_examples

EXAMPLES = [
    pytest.param(example, id=f"{page.name}-{number}")
    for page in PAGES
    for number, example in enumerate(doc_examples(page), 1)
    if not example["elsewhere"]
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs_and_prints_what_follows_it(example, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    for name, text in re.findall(r"```\w+ title=\"(.+?)\"\n(.*?)```", example.string, re.DOTALL):
        (tmp_path / name).write_text(text, encoding="utf-8")
    exec(compile(example["code"], "<example>", "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out == (example["output"] or "")


def blocks_of(language, page):
    return re.findall(rf"```{language}.*?\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


CONFIGS = [pytest.param(text, id=page.name) for page in PAGES for text in blocks_of("toml", page)]


@pytest.mark.parametrize("text", CONFIGS)
def test_a_config_loads_without_a_warning(text, tmp_path):
    (tmp_path / "config.toml").write_text(text, encoding="utf-8")
    assert load_config(tmp_path / "config.toml").warnings == ()


def test_the_sample_plan_is_valid():
    [text] = blocks_of("markdown", PROJECT / "docs/formats.md")
    assert parse_plan(text, {"calm-teal-heron"}).current.content == "Build the index"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
