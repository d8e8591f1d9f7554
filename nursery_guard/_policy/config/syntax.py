"""From text to plain dicts. Each parser raises ValueError, with the line where it is known."""

import re
import tomllib
from typing import Any

import pyjson5

MAX_NESTING = 50
MAX_TABLE_NAME = 10_000
MAX_KEYS = 30_000
"""Each can cost an error and a search for a near name. Every part of a dotted key counts."""
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

# tomllib takes time and memory quadratic in the number of a dotted key's parts.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING}}}")
# It also goes over the whole name of a table again for each key in it.
_HEADER = re.compile(rf"^[ \t]*+\[\[?+((?:[ \t.]|{_KEY_PART})++)\]", re.MULTILINE)
_KEY_OF_LINE = re.compile(rf"^[ \t]*+\[{{0,2}}+((?:[ \t.]|{_KEY_PART})++)[=\]]", re.MULTILINE)
_END_OF_KEY = re.compile(r"""[\w"'-][ \t]*+[=\]]""")


def parse_toml(text: str) -> dict[str, Any]:
    if key := _LONG_KEY.search(text):
        raise ValueError(f"line {_line(text, key.start())}: {_TOO_DEEP}")
    for header in _HEADER.finditer(text):
        if len(header[1]) > MAX_TABLE_NAME:
            cause = f"the table's name is longer than the limit of {MAX_TABLE_NAME:,} characters"
            raise ValueError(f"line {_line(text, header.start())}: {cause}")
    dots = sum(key.count(".") for key in _KEY_OF_LINE.findall(text))
    if dots + len(_END_OF_KEY.findall(text)) > MAX_KEYS:
        raise ValueError(f"the file has more than the limit of {MAX_KEYS:,} keys")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"not valid TOML: {error}") from None


def parse_json(text: str) -> dict[str, Any]:
    try:
        document = pyjson5.decode(text, maxdepth=MAX_NESTING)
    except pyjson5.Json5DecoderException as error:
        # It counts characters, and an editor counts lines.
        offset = re.search(r"near (\d+)", str(error.message))
        place = f"line {_line(text, max(int(offset[1]) - 1, 0))}: " if offset else ""
        raise ValueError(f"{place}not valid JSON: {error.message}") from None
    except OverflowError:  # pyjson5 reads \U and eight digits, but does not check their range
        raise ValueError("not valid JSON: a \\U escape names no character") from None
    if not isinstance(document, dict):
        raise ValueError("the file must hold one JSON object, in { and }")
    return document


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
