"""From text to plain dicts. Each parser raises ValueError, with the line where it is known."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyjson5

MAX_NESTING = 50
MAX_TABLE_NAME = 10_000
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

# tomllib takes time and memory quadratic in the number of a dotted key's parts.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_NESTING}}}")
# It also goes over the whole name of a table again for each key in it.
_HEADER = re.compile(rf"^[ \t]*+\[\[?+((?:[ \t.]|{_KEY_PART})++)\]", re.MULTILINE)
_JSON_TOKEN = re.compile(
    r"""
    //[^\n\u2028\u2029]*+ | /\*.*?(?:\*/|\Z)
    | (?P<word> "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | [^\s\ufeff"'/{}\[\]:,]++ )
    | [{}\[\]:]
    """,
    re.VERBOSE | re.DOTALL,
)


def parse_toml(text: str) -> dict[str, Any]:
    if key := _LONG_KEY.search(text):
        raise ValueError(f"line {_line(text, key.start())}: {_TOO_DEEP}")
    for header in _HEADER.finditer(text):
        if len(header[1]) > MAX_TABLE_NAME:
            cause = f"the table's name is longer than the limit of {MAX_TABLE_NAME:,} characters"
            raise ValueError(f"line {_line(text, header.start())}: {cause}")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).removesuffix(")").rpartition(" (at ")
        if not place.startswith("line"):
            place = f"line {_line(text, len(text.rstrip()))}"
        raise ValueError(f"{place}: not valid TOML: {cause}") from None
    except ValueError:
        raise ValueError("a number has too many digits") from None


def parse_json(text: str) -> dict[str, Any]:
    try:
        document = pyjson5.decode(text, maxdepth=MAX_NESTING)
    except pyjson5.Json5DecoderException as error:
        raise ValueError(_json_fault(text, str(error.message))) from None
    except OverflowError:  # pyjson5 reads \U and eight digits, but does not check their range
        raise ValueError("not valid JSON: a \\U escape names no character") from None
    if not isinstance(document, dict):
        raise ValueError("the file must hold one JSON object, in { and }")
    return document


def repeated_keys(text: str) -> Iterator[tuple[str, ...]]:
    """The keys that an object in valid JSON repeats, of which pyjson5 just keeps the last."""
    path: list[str] = []
    counts: list[Counter[str]] = []
    word = ""
    for token in _JSON_TOKEN.finditer(text):
        if token["word"]:
            word = token["word"]
        elif token[0] in ("{", "["):
            path.append("")
            counts.append(Counter())
        elif token[0] in ("}", "]"):
            del path[-1], counts[-1]
        elif token[0] == ":":
            [key] = pyjson5.decode(f"{{{word}:0}}")
            path[-1] = key
            counts[-1][key] += 1
            if counts[-1][key] == 2:
                yield tuple(path)


def _json_fault(text: str, message: str) -> str:
    """Reword the likes of "Expected b'comma' or U+007d near 8, found U+0022"."""
    position = re.search(r"(?: starting)? near (\d+)", message)
    if position is None:
        return f"not valid JSON: {message}"
    line = _line(text, max(int(position[1]) - 1, 0))
    if message.startswith("Maximum nesting"):
        return f"line {line}: {_TOO_DEEP}"
    cause = re.sub(r"b'(.*?)'", r"\1", message.replace(position[0], ""))
    cause = cause.replace("Unclosed NumericLiteral", "Invalid number")
    cause = cause.replace("JSON5Value", "a value").replace("IdentifierStart", "a key")
    cause = re.sub(r"U\+([0-9a-fA-F]{4,6})", lambda code: repr(chr(int(code[1], 16))), cause)
    return f"line {line}: not valid JSON: {cause}"


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
