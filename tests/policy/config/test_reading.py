import pickle

import pytest

from nursery_guard.config import ConfigError, load_config

TOML = "\n# zwölf\n[limits]  \n\tlive = 2"
JSON = '\n// zwölf\n{  \n\t"maxSubagents": 2,\n}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize(("text", "name"), [(TOML, "c.toml"), (JSON, "c.JSONC")])
def test_a_file_reads_however_it_was_saved(load, encoding, end, text, name):
    assert load(("\ufeff" + text.replace("\n", end)).encode(encoding), name).limits.live == 2


@pytest.mark.parametrize("data", [TOML.encode("utf-16-le"), f"\ufeff{TOML}".encode("utf-16")])
def test_a_file_reads_with_no_byte_order_mark_and_with_two(load, data):
    assert load(data).limits.live == 2


@pytest.mark.parametrize("text", [TOML, JSON])
def test_without_a_known_suffix_the_content_decides(load, text):
    assert load(text, "settings.txt").limits.live == 2


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("", "c.toml"),
        ("# depth = 3\n[limits]", "c.toml"),
        ("[tool.nursery-guard]", "pyproject.toml"),
        ("{ /* to do */ }", "c.jsonc"),
    ],
)
def test_an_empty_config_draws_a_warning(load, text, name):
    assert load(text, name).warnings == (f"{name}: the file sets nothing, so the defaults apply",)


BROKEN = [
    ("c.md", "---\nname: a\n---\n", "this is an agent in Markdown; give it as --agents"),
    ("c.toml", TOML.encode("latin-1"), "line 2: not UTF-8 text"),
    ("c.toml", "# \0", "not text"),
    ("c.toml", "\ufeff\n\n".encode() + b"\xff", "line 3: not UTF-8 text"),
    ("c.toml", "\n\ud800#".encode("utf-16", "surrogatepass"), "line 2: not UTF-16 text"),
    (
        "c.toml",
        "\n[limits\n",
        "not valid TOML: Expected ']' at the end of a table declaration (at line 2, column 8)",
    ),
    ("c.toml", "\na = [\n", "not valid TOML: Invalid value (at end of document)"),
    ("c.toml", "#" * 1_000_001, "the file is larger than the limit of 1,000,000 bytes"),
    ("c.toml", "a = " + "[" * 100_000, "nested more than 50 levels"),
    ("c.toml", "\n" + 'a . "b".' * 100_000 + "a = 1", "line 2: nested more than 50 levels"),
    (
        "c.toml",
        f"\n [[ a . '{'b' * 10_000}']]",
        "line 2: the table's name is longer than the limit",
    ),
    ("c.toml", "a = " + "9" * 5000, "not valid TOML: Exceeds the limit"),
    ("c.toml", "a.b.c = 1\n" * 10_001, "the file has more than the limit of 30,000 keys"),
    ("c.toml", "a = {" + "b = 1, " * 30_000, "the file has more than the limit of 30,000 keys"),
    ("c.toml", '"\\u001b[2J\\n" = 1', r'"\x1b[2J\n": unknown key'),
    ("c.toml", 'workspace.allow = ["[z-a]"]', 'workspace.allow: "[z-a]" is no pattern'),
    ("c.toml", f"workspace.allow = ['{'a' * 20_001}']", "workspace.allow: is longer than"),
    ("c.json", '{"é😀": 1\n"b": 2}', "line 2: not valid JSON: Expected b'comma'"),
    ("c.json", '{\n"a": 1.2.3}', "line 2: not valid JSON: Unclosed b'NumericLiteral'"),
    ("c.json", "{}\n\n/* open", "line 3: not valid JSON: Unclosed b'comment'"),
    ("c.json", "[" * 100_000, "line 1: not valid JSON: Maximum nesting level exceeded"),
    ("c.json", "{},", "line 1: not valid JSON: Extra data"),
    ("c.json", r'{"a": "\U00110000"}', r"not valid JSON: a \U escape names no character"),
    ("c.json", "[]", "the file must hold one JSON object"),
    ("c.json", "", "line 1: not valid JSON: No JSON data found"),
]


@pytest.mark.parametrize(("name", "content", "start"), BROKEN, ids=range(len(BROKEN)))
def test_what_cannot_be_read_gets_one_clear_line(faults, name, content, start):
    [fault] = faults(content, name)
    assert fault.startswith(start)


def test_a_missing_file_is_a_config_error_and_that_pickles(tmp_path):
    with pytest.raises(ConfigError) as caught:
        load_config(tmp_path / "none")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.faults == (f"{tmp_path / 'none'}: cannot be read: No such file or directory",)
    assert str(copy) == copy.faults[0]
