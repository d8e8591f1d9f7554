"""Paths as a model reads and writes them. Every name has a spelling that is one printable line."""

import re

from nursery_guard._util.text import printable

Parts = tuple[str, ...]
"""The names on the way down from the workspace's folder, which is itself the empty tuple."""

_ESCAPE = re.compile(r"\\(?:[\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


def spell(parts: Parts) -> str:
    return printable("/".join(parts).replace("\\", "\\\\")) or "."


def unspell(path: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), path)
