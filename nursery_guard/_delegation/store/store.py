"""One root session's folder of delegations."""

import os
from collections.abc import Iterator
from pathlib import Path

import attrs

from nursery_guard._delegation.store import delegation_file, disk
from nursery_guard._delegation.store import names as _names
from nursery_guard._delegation.store.delegation import Delegation, Listing, Status
from nursery_guard._delegation.store.store_errors import (
    DamagedFileError,
    UnknownDelegationError,
    as_damage,
)
from nursery_guard._util.checks import check_type
from nursery_guard._util.text import one_line

_ABSENT = (FileNotFoundError, NotADirectoryError)


class Store:
    """The delegations and the plan of one root session, as Markdown files in one folder.

    Nothing is made until the first write, and there is nothing to close. Every call blocks, so
    use a thread from async code. Any number of threads and processes may share a folder. A call
    raises `OSError` when the machine fails, as with a full disk or no file descriptors left.
    The value of a variable that looks like a secret is saved as `[API key]`.

    An id is three words in lower case, such as `calm-teal-heron`, and a task's has `task-` before
    them. An id that is looked up may have `ref:` before it. `id in store` says whether it has a
    file.

    Args:
        folder: The folder of all projects. None is `delegations` in the user's data folder.
        project: The project's name. None is the `project_name` of the working folder.
        session: The root session's id.

    Raises:
        InvalidNameError: The project or the session is not printable text of at most 200 bytes,
            holds a slash or a backslash, or is `.` or `..`.

    Example:
        ```python
        store = Store("delegations", project="shop", session="monday")
        for delegation in store.list().delegations:
            print(delegation.title, store.read(delegation.id)[1])
        ```
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        project: str | None = None,
        session: str,
    ) -> None:
        if project is None:
            project = _names.project_name(os.getcwd())
        names = _names.valid_name("project", project), _names.valid_name("session", session)
        self._path = _names.root_folder(folder).joinpath(*names)
        self._swept = False

    @classmethod
    def _at(cls, path: Path) -> "Store":
        """The store in a folder that was found on disk, whatever its name."""
        store = cls(path, project="found", session="found")
        store._path = path
        return store

    @property
    def path(self) -> Path:
        """The session's own folder: `<folder>/<project>/<session>`."""
        return self._path

    def __repr__(self) -> str:
        return f"<Store at {self._path}>"

    def __contains__(self, id: object) -> bool:
        """Whether the id has a file, even a damaged one."""
        return isinstance(id, str) and os.path.exists(self._file(_names.cited_id(id)))

    def create(self, delegation: Delegation, body: str = "") -> None:
        """Write a new delegation, durably.

        Unless it has ended, this process claims it with a file lock, which takes a descriptor.
        The claim ends when the process tries to save an ended status, or dies. An unfinished
        delegation that nobody claims reads as `interrupted`.

        Args:
            delegation: Its header. Each text is saved as one line, and cut if it is long.
            body: Its result or partial work, which is saved exactly, except for secrets.

        Raises:
            FileExistsError: Some process has taken the id.
            InvalidNameError: The id is not three words.
            OSError: The write failed, or the file system has no `flock` or hard links.
        """
        self._put(delegation, body, exclusive=True)

    def save(self, delegation: Delegation, body: str) -> None:
        """Replace a delegation's file, or make it, durably. A read mark is kept.

        Args:
            delegation: Its header.
            body: Its result or partial work, which is saved exactly, except for secrets.

        Raises:
            OSError: The write failed. The file is whole: the old version, unless only the
                last sync failed.
        """
        check_type("delegation", delegation, Delegation)
        try:
            self._put(delegation, body, exclusive=False)
        finally:
            if delegation.status.ended:
                disk.release(self._file(delegation.id))

    def read(self, id: str) -> tuple[Delegation, str]:
        """Read a delegation, without marking it as read.

        Returns:
            Its header, and its body exactly as it was saved.

        Raises:
            UnknownDelegationError: No file has this id.
            DamagedFileError: The file cannot be understood.
            InvalidNameError: The id is not three words.
        """
        return self._load(_names.cited_id(id), whole=True)

    def mark_read(self, id: str) -> None:
        """Mark a delegation as read, for good.

        Raises:
            UnknownDelegationError: No file has this id.
        """
        id = _names.cited_id(id)
        if id not in self:
            raise UnknownDelegationError(id)
        if not self._mark(id).exists():
            disk.write(self._mark(id), b"")

    def _mark_unread(self, id: str) -> None:
        """For a task that has been resumed, and so has a new result."""
        self._mark(id).unlink(missing_ok=True)

    def list(self) -> Listing:
        """List the delegations. Of a file that nobody has edited, only 8 KiB are read.

        Returns:
            The delegations, oldest first, and a message for each damaged file.
        """
        try:
            names = sorted(filter(_names.is_delegation, os.listdir(self._path)))
        except _ABSENT:
            return Listing()
        except OSError as error:
            return Listing(damaged=(str(as_damage(self._path, error)),))
        found, damaged = [], []
        for name in names:
            try:
                found.append(self._load(name.removesuffix(".md"), whole=False)[0])
            except UnknownDelegationError:
                continue  # deleted in the meantime
            except DamagedFileError as error:
                damaged.append(str(error))
        return Listing(tuple(sorted(found, key=lambda each: each.started)), tuple(damaged))

    def write_plan(self, text: str) -> None:
        """Replace the session's plan, durably. The text is not validated."""
        check_type("text", text, str)
        self._sweep_once()
        disk.write(self._path / _names.PLAN, delegation_file.encode(text))

    def read_plan(self) -> str | None:
        """Read the text of the session's plan.

        Returns:
            The text, or None if no plan was saved.

        Raises:
            DamagedFileError: The file is not text.
        """
        path = self._path / _names.PLAN
        try:
            with disk.open_to_read(path) as file:
                return delegation_file.decode(file.read())
        except _ABSENT:
            return None
        except (OSError, ValueError) as error:
            raise as_damage(path, error) from error

    def _file(self, id: str) -> Path:
        return self._path / f"{id}.md"

    def _mark(self, id: str) -> Path:
        """A file of its own, so that marking never rewrites a result or races with a save."""
        return self._path / f".{id}.read"

    def _sweep_once(self) -> None:
        if not self._swept:
            self._swept = True
            disk.sweep(self._path)

    def _put(self, delegation: Delegation, body: str, *, exclusive: bool) -> None:
        check_type("delegation", delegation, Delegation)
        check_type("body", body, str)
        id = _names.valid_id(delegation.id)
        self._sweep_once()
        data = delegation_file.render(delegation, body)
        disk.write(self._file(id), data, exclusive=exclusive, claim=not delegation.status.ended)
        if not delegation.unread:
            self.mark_read(id)
        elif exclusive:  # a deleted namesake may have left its mark
            self._mark_unread(id)

    def _load(self, id: str, *, whole: bool) -> tuple[Delegation, str]:
        path = self._file(id)
        try:
            delegation, body = _read_file(path, whole=whole)
            if delegation.id != id:
                raise ValueError(f"its ID, {one_line(delegation.id, 60)!r}, is not the file's name")
        except _ABSENT:
            raise UnknownDelegationError(id) from None
        except (OSError, ValueError) as error:
            raise as_damage(path, error) from error
        return attrs.evolve(delegation, unread=not os.path.exists(self._mark(id))), body


def _read_file(path: Path, *, whole: bool) -> tuple[Delegation, str]:
    while True:
        with disk.open_to_read(path) as file:
            status = os.fstat(file.fileno())
            # Asked before the reading, so that a busy writer cannot outrun a long read for ever.
            claimed = disk.is_claimed(file)
            if not claimed and not os.path.samestat(status, path.stat()):
                continue  # a writer let this version go because there is a newer one
            head = None if whole else delegation_file.read_head(file, status.st_size)
            if head is not None:
                delegation, body = head, ""
            else:
                file.seek(0)
                delegation, body = delegation_file.parse(file.read())
        if not (claimed or delegation.status.ended):
            delegation = attrs.evolve(delegation, status=Status.INTERRUPTED, partial=True)
        return delegation, body


def find_stores(folder: str | os.PathLike[str] | None = None) -> list[Store]:
    """Find every session that has delegations or a plan.

    Args:
        folder: A data, `delegations`, project or session folder. None is our own data folder.

    Returns:
        A store for each session at or below it, in the order of their paths.
    """
    top = _names.root_folder(folder)
    paths = {*_sessions(top, depth=2), *_sessions(top / _names.DELEGATIONS, depth=2)}
    return [Store._at(path) for path in sorted(paths)]


def _sessions(folder: Path, depth: int) -> Iterator[Path]:
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except _ABSENT:
        return
    except OSError as error:
        yield as_damage(folder, error).path  # whose listing will say what is wrong
        return
    if any(entry.name == _names.PLAN or _names.is_delegation(entry.name) for entry in entries):
        yield folder
    if depth:
        for entry in entries:
            if os.path.isdir(entry):
                yield from _sessions(Path(entry), depth - 1)
