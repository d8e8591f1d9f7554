"""The work of the three tools, which runs in a thread. Each answer is one page."""

import bisect
import fnmatch
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import closing

import attrs

from nursery_guard._delegation.workspace.folder import Folder, Unreadable, spell
from nursery_guard._delegation.workspace.lines import pieces
from nursery_guard._delegation.workspace.walk import MAX_ENTRIES, Entry, walk
from nursery_guard._delegation.workspace.withheld import Parts
from nursery_guard._util.keys import Keys
from nursery_guard.tools import ToolError

PAGE = 16_000
"""Characters. It is below the toolset's own page, so that an answer is not cut a second time."""
MAX_LINES = 500_000
"""The most that one search reads. Each piece of a long line counts as one."""
_AROUND = 150
"""Characters shown on either side of a match."""


@attrs.define
class _Page:
    rows: list[str] = attrs.Factory(list)
    size: int = 0
    skipped: list[Entry] = attrs.Factory(list)
    """What may hold more of what was asked for."""

    def add(self, row: str) -> bool:
        """False if there is no room. There always is for the first, so that each call gets on."""
        self.size += len(row) + 1
        fits = self.size <= PAGE or not self.rows
        if fits:
            self.rows.append(row)
        return fits

    def text(self, *, if_empty: str, more: str = "") -> str:
        named = [_label(entry)[-300:] for entry in self.skipped[:5]]
        if len(self.skipped) > len(named):
            named.append(f"and {len(self.skipped) - len(named)} more")
        note = f"[Not searched: {'; '.join(named)}.]" if named else ""
        return "\n".join(filter(None, [*(self.rows or [if_empty]), note, more]))


def _more(**arguments: object) -> str:
    changed = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return f"[Not finished. To go on, repeat the call with {changed}.]"


def _label(entry: Entry) -> str:
    path = spell(entry.parts) + "/" * entry.is_folder
    if entry.fault:
        return f"{path} ({entry.fault})"
    return path if entry.is_folder else f"{path} ({entry.size} bytes)"


def _matches(entry: Entry, glob: str) -> bool:
    return not glob or fnmatch.fnmatchcase(entry.parts[-1], glob)


def listing(folder: Folder, top: Parts, glob: str, start: Parts) -> str:
    page, more = _Page(), ""
    for seen, entry in enumerate(walk(folder, top, start, deep=bool(glob))):
        matches = _matches(entry, glob)
        if seen == MAX_ENTRIES or (matches and not page.add(_label(entry))):
            more = _more(start=spell(entry.parts))
            break
        if entry.is_folder and entry.fault and not matches:
            page.skipped.append(entry)
    return page.text(if_empty="[Nothing found.]", more=more)


def reading(folder: Folder, path: Parts, line: int, column: int, limit: int | None) -> str:
    page, notes = _Page(), []
    with folder.open(path) as file, closing(pieces(file, line, column)) as text:
        for number, at, piece in text:
            row = f"{number}\t{piece}" if at == 1 or not page.rows else piece
            if (limit is not None and number >= line + limit) or not page.add(row):
                notes.append(_more(line=number, column=at))
                break
    if not page.rows and not notes:
        if (line, column) == (1, 1):
            return "[The file is empty.]"
        raise ToolError(f"'{spell(path)}' ends before that. Give a smaller line or column.")
    first, tab, rest = "".join(page.rows).partition("\t")
    if column > 1 or (notes and at > 1):  # a long line is cut, perhaps inside a key
        rest = Keys().hide_in_excerpt(rest)
    shown = (first + tab + rest).removesuffix("\n")
    if "\ufffd" in shown:
        notes.insert(0, "[\ufffd stands for bytes that are not valid in the file's encoding.]")
    return "\n".join([shown, *notes])


class Literal:
    """Text to look for, in time that does not grow with its length."""

    def __init__(self, text: str, *, ignore_case: bool) -> None:
        self._ignore_case = ignore_case
        sought = _fold(text) if ignore_case else text
        self.longest = len(sought)
        """The most characters that a match can have."""
        # `re` finds a plain literal in linear time. With re.IGNORECASE it does not.
        self._search = re.compile(re.escape(sought)).search

    def find(self, text: str) -> tuple[int, int] | None:
        """The start and the end of the first match."""
        searched = _fold(text) if self._ignore_case else text
        match = self._search(searched)
        if match is None:
            return None
        if len(searched) == len(text):
            return match.span()
        # Folding made some characters longer, as it makes ß into ss.
        ends = list(itertools.accumulate(len(_fold(char)) for char in text))
        return bisect.bisect_right(ends, match.start()), bisect.bisect_left(ends, match.end()) + 1


def _fold(text: str) -> str:
    """Turkish pairs its two kinds of i in another way than other languages, so all four match."""
    return text.replace("İ", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i").casefold()


@attrs.define
class Search:
    folder: Folder
    sought: Literal
    _page: _Page = attrs.Factory(_Page)
    _files: int = 0
    _lines: int = 0

    def run(self, top: Parts, glob: str, start: Parts, line: int) -> str:
        for seen, entry in enumerate(walk(self.folder, top, start, deep=True)):
            first = line if entry.parts == (start or top) else 1
            if seen == MAX_ENTRIES:
                return self._answer(_more(start=spell(entry.parts), line=first))
            if not (entry.is_folder or _matches(entry, glob)):
                continue
            unread = self._entry(entry, first)
            if unread is not None:
                return self._answer(_more(start=spell(entry.parts), line=unread))
        return self._answer()

    def _entry(self, entry: Entry, first: int) -> int | None:
        """The line from which to go on, if this call can take no more."""
        if entry.fault:
            self._page.skipped.append(entry)
        elif not entry.is_folder:
            try:
                with (
                    self.folder.open(entry.parts) as file,
                    closing(pieces(file, first)) as text,
                ):
                    unread = self._file(spell(entry.parts), text)
            except Unreadable as error:
                self._page.skipped.append(attrs.evolve(entry, fault=str(error)))
            else:
                self._files += 1
                return unread
        return None

    def _file(self, path: str, text: Iterator[tuple[int, int, str]]) -> int | None:
        matched, window = 0, ""
        for number, at, piece in text:
            if at == 1 and self._lines >= MAX_LINES:
                return number
            self._lines += 1
            # A match may lie across two pieces.
            window = piece if at == 1 else window[-self.sought.longest - _AROUND :] + piece
            span = None if number == matched else self.sought.find(window)
            if span is None:
                continue
            matched = number
            column = at + len(piece) - len(window)
            if not self._page.add(f"{path}:{number}:{_excerpt(window, column, *span)}"):
                return number
        return None

    def _answer(self, more: str = "") -> str:
        no_match = f"[No match. Files searched for that literal text: {self._files}.]"
        return self._page.text(if_empty=no_match, more=more)


def _excerpt(window: str, column: int, start: int, end: int) -> str:
    """The line, or if it is long, the match's column and surroundings.

    The window begins at `column` of its line, and the match is from `start` to `end` of it.
    """
    text = window.removesuffix("\n")
    if column == 1 and len(text) <= end - start + 2 * _AROUND:
        return f" {text}"
    around = Keys().hide_in_excerpt(text[max(0, start - _AROUND) : end + _AROUND])
    return f"{column + start}: …{around}…"
