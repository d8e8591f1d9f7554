"""The names of the store's files and folders. None of them can lead out of it."""

import hashlib
import os
import re
import reprlib
from pathlib import Path

import platformdirs

from nursery_guard._delegation.store.store_errors import InvalidNameError
from nursery_guard._util.checks import check_type

DELEGATIONS = "delegations"
PLAN = "plan.md"
_LONGEST = 200  # bytes, where file systems allow 255
_ID = re.compile(r"(task-)?[a-z]+-[a-z]+-[a-z]+")


def _is_id(text: str) -> bool:
    return len(text) <= _LONGEST and _ID.fullmatch(text) is not None


def is_delegation(filename: str) -> bool:
    return filename.endswith(".md") and _is_id(filename.removesuffix(".md"))


def valid_id(id: str) -> str:
    if not _is_id(id):
        raise InvalidNameError(
            f"{reprlib.repr(id)} is not a delegation id, which is three words like calm-teal-heron"
        )
    return id


def cited_id(reference: str) -> str:
    """The id in a reference, which may have `ref:` before it."""
    check_type("id", reference, str)
    return valid_id(reference.removeprefix("ref:"))


def valid_name(kind: str, name: str) -> str:
    check_type(kind, name, str)
    if name in ("", ".", ".."):
        fault = "it names no folder of its own"
    elif "/" in name or "\\" in name:
        fault = "it has a slash in it"
    elif not name.isprintable():
        fault = "it has a character that cannot be printed"
    elif len(name.encode()) > _LONGEST:
        fault = f"it is longer than {_LONGEST} bytes"
    else:
        return name
    raise InvalidNameError(f"{reprlib.repr(name)} cannot be the name of a {kind}: {fault}")


def root_folder(folder: str | os.PathLike[str] | None) -> Path:
    """Absolute, so that a change of working folder does not move a store."""
    if folder is None:
        folder = platformdirs.user_data_path("nursery-guard", appauthor=False) / DELEGATIONS
    return Path(os.path.abspath(os.path.expanduser(folder)))


def project_name(folder: str | os.PathLike[str]) -> str:
    """Name a project after its folder, for `Store(project=...)`.

    Returns:
        The folder's own name and a hash of its real path, such as `shop-3f9a1c0b7d42`.
    """
    path = os.path.realpath(folder)
    readable = re.sub(r"\W+", "-", os.path.basename(path))[:40].strip("-") or "project"
    return f"{readable}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
