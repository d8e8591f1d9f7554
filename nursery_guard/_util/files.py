"""Text files, as people really save them."""

import json
import os
from typing import BinaryIO


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins with these bytes: UTF-8, UTF-16 or UTF-32.

    Four bytes are enough. The codec drops a byte order mark.
    """
    return json.detect_encoding(head)


def decode(data: bytes, errors: str = "strict") -> str:
    """A file's text, with its line ends as they are. Raises ValueError, which names the line."""
    encoding = encoding_of(data)
    try:
        return data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        name = encoding.upper().removesuffix("-SIG")
        raise ValueError(f"line {line}: not {name} text; save the file as UTF-8") from None


def read_stream(stream: BinaryIO, limit: int, what: str) -> str:
    """Read and decode at most `limit` bytes. Raises OSError or ValueError.

    A ValueError's text is the cause alone, for the caller to put the file's name before.
    """
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{what} is larger than the limit of {limit:,} bytes")
    return decode(data).removeprefix("\ufeff")  # a converted file can have a second mark


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """Do as `read_stream` does, for the file at `path`."""
    with open(os.fspath(path), "rb") as file:
        return read_stream(file, limit, "the file")
