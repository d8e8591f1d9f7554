"""Text files, as people really save them."""

import codecs
import os

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def marked_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if these first bytes of a file are its byte order mark."""
    return next((name for name, marks in _MARKS.items() if head.startswith(marks)), None)


def decode(data: bytes) -> str:
    """UTF-8, or whatever a byte order mark says. The mark is dropped; line ends are kept.

    Raises ValueError for anything else.
    """
    encoding = marked_encoding(data) or "UTF-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line}: not {encoding} text; save the file as UTF-8") from None
    return text.removeprefix("\ufeff")


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """Read and decode a file of at most `limit` bytes. Raises OSError or ValueError.

    A ValueError's text is the cause alone, for the caller to put the file's name before.
    """
    with open(os.fspath(path), "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"the file is larger than the limit of {limit:,} bytes")
    return decode(data)
