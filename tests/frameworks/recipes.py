"""The code of docs/elsewhere.md."""

import runpy

from tests.helpers import PROJECT, doc_examples

PAGE = PROJECT / "docs/elsewhere.md"


def code_under(heading):
    [example] = [
        each
        for each in doc_examples(PAGE)
        if each.string[: each.start()].rpartition("## ")[2].startswith(f"{heading}\n")
    ]
    return example["code"]


def agent_code(framework):
    """With the tool that the frameworks on asyncio share."""
    shared = "" if framework == "smolagents" else code_under("Use your agent framework")
    return shared + code_under(framework)


def load(heading, folder, **names):
    return run_code(code_under(heading), folder, **names)


def run_code(code, folder, **names):
    """Run a recipe and return its globals. It is saved first, as some frameworks read source."""
    path = folder / "recipe.py"
    path.write_text(code, encoding="utf-8")
    return runpy.run_path(str(path), names)
