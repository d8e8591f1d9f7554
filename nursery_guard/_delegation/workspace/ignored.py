"""What git ignores, worked out from its files, so that it needs no git and no repository."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
from pathspec import GitIgnoreSpec

from nursery_guard._util.files import decode

_EXCLUDES_FILE = re.compile(r'^\s*excludesfile\s*=\s*"?([^"#;\r\n]*)', re.IGNORECASE | re.MULTILINE)


@attrs.frozen
class Pattern:
    """One line of an ignore file."""

    regex: re.Pattern[str]
    negated: bool
    folders_only: bool


def parse(lines: Iterable[str], *, ignore_case: bool) -> list[Pattern]:
    """Like git, this skips a line that is no valid pattern."""
    flags = re.DOTALL | (re.IGNORECASE if ignore_case else 0)  # a name may hold a line break
    patterns = []
    for line in lines:
        folders_only = line.rstrip().endswith("/")
        text = _composed(line.rstrip()[:-1] if folders_only else line)
        with contextlib.suppress(ValueError, re.error):
            for each in GitIgnoreSpec.from_lines([text]).patterns:
                if each.regex is not None:
                    regex = re.compile(each.regex.pattern, flags)
                    patterns.append(Pattern(regex, not each.include, folders_only))
    return patterns


def verdict(patterns: list[Pattern], path: str, is_folder: bool) -> bool | None:
    """Whether the last pattern that matches this very path takes it. None if none matches."""
    path = _composed(path)
    for pattern in reversed(patterns):
        match = pattern.regex.search(path)
        # pathspec sets a group when only a folder above matched. To count that as a match would
        # let `!docs` bring back every ignored file in docs, which git does not do.
        if match and match.lastgroup is None and (is_folder or not pattern.folders_only):
            return not pattern.negated
    return None


class Ignored:
    """Each ignore file is read once, when it is first needed."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        upward = (workspace, *workspace.parents)
        self._top = next((each for each in upward if os.path.exists(each / ".git")), workspace)
        self._rules: dict[Path, list[tuple[int, list[Pattern]]]] = {}
        # A person chose the workspace, so it does not matter who ignores it.
        self._folders = {workspace: False}

    def covers(self, path: Path, is_folder: bool) -> bool:
        """Whether git ignores it, or a folder above it. Raises OSError or ValueError."""
        if path == self._workspace:
            return False
        parent = path.parent
        if parent not in self._folders:
            self._folders[parent] = self.covers(parent, is_folder=True)
        if self._folders[parent]:
            return True
        for depth, patterns in self._rules_in(parent):
            found = verdict(patterns, "/".join(path.parts[depth:]), is_folder)
            if found is not None:
                return found
        return False

    def _rules_in(self, folder: Path) -> list[tuple[int, list[Pattern]]]:
        """The strongest first, each after the depth of the folder that it is relative to."""
        if folder not in self._rules:
            own = [(len(folder.parts), _patterns_in(file)) for file in _ignore_files(folder)]
            above = [] if folder == self._top else self._rules_in(folder.parent)
            self._rules[folder] = own + above
        return self._rules[folder]


def _ignore_files(folder: Path) -> Iterator[Path]:
    """Those that begin to count in this folder, the strongest first."""
    if os.path.isfile(folder / ".gitignore") and not os.path.islink(folder / ".gitignore"):
        yield folder / ".gitignore"
    git = folder / ".git"
    if not os.path.exists(git):
        return
    if link := _text_of(git):  # a worktree or a submodule
        git = folder / link.removeprefix("gitdir:").strip()
        git /= _text_of(git / "commondir").strip()
    yield git / "info" / "exclude"
    users = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git")
    configs = users / "config", Path("~/.gitconfig"), git / "config"
    named = [name.strip() for each in configs for name in _EXCLUDES_FILE.findall(_text_of(each))]
    yield folder / os.path.expanduser(named[-1] if named else users / "ignore")


def _patterns_in(file: Path) -> list[Pattern]:
    # Where the file system ignores case, a model could otherwise ask for a file in capitals.
    ignore_case = os.path.exists(file.with_name(file.name.swapcase()))
    return parse(_text_of(file).splitlines(), ignore_case=ignore_case)


def _text_of(file: Path) -> str:
    path = Path(os.path.expanduser(file))
    return decode(path.read_bytes(), "surrogateescape") if os.path.isfile(path) else ""


def _composed(text: str) -> str:
    """macOS finds a file by either spelling of an accent."""
    return unicodedata.normalize("NFC", text)
