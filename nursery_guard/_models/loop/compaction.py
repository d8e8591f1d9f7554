"""Making a conversation shorter. Sizes are characters, and leave out the run's own prompt."""

from collections.abc import Callable, Iterator

import attrs

from nursery_guard._models.loop.conversation import Conversation, Input, ModelTurn, Passage

_TARGET = 2 / 3
"""The share of the room to shrink to. Each change voids the server's cache, so make few."""
_STUB = 200
"""What is left of an old result."""
_CUT_NOTE = 150
"""About the length of the line that says how to read the rest."""
_SHORTEST_SUMMARY = 600

Keep = Callable[[str], str | None]
"""Stores a result, and returns the id by which the model can read it."""


@attrs.frozen
class Compaction:
    """One effort to bring a conversation within `room`, as it is sent to `origin`."""

    conversation: Conversation
    origin: object
    room: int

    @property
    def target(self) -> int:
        return int(self.room * _TARGET)

    @property
    def summary_size(self) -> int:
        return max(self.target // 3, _SHORTEST_SUMMARY)

    def size(self, start: int = 0, end: int | None = None) -> int:
        return self.conversation.size(self.origin, start, end)

    def _last_turn(self) -> int:
        """The index of the model's latest turn. It has not yet read what follows that."""
        entries = self.conversation.entries
        return max(
            (n for n, entry in enumerate(entries) if isinstance(entry, ModelTurn)), default=0
        )

    # First, results are shortened

    def shorten(self, keep: Keep) -> None:
        """Cut old results, oldest first. If that is not enough, cut the largest new ones."""
        last_turn = self._last_turn()
        excess = self.size() - self.target
        for index, result in self._results(0, last_turn):
            if excess <= 0:
                return
            excess -= self._cut(index, result, _STUB, keep)

        size = self.size()
        unread = list(self._results(last_turn, len(self.conversation.entries)))
        if size <= self.room:
            return
        others = size - sum(len(result.text) for _, result in unread)
        allowed = max(self.target - others, self.target // 2)  # a summary can make that much room
        unread.sort(key=lambda found: len(found[1].text))
        for done, (index, result) in enumerate(unread):
            share = allowed // (len(unread) - done)
            saved = self._cut(index, result, max(share - _CUT_NOTE, _STUB), keep)
            allowed -= len(result.text) - saved

    def _results(self, start: int, end: int) -> Iterator[tuple[int, Passage]]:
        for index, entry in enumerate(self.conversation.entries[start:end], start):
            if isinstance(entry, Input):
                yield from ((index, each) for each in entry.passages if each.kind == "result")

    def _cut(self, index: int, result: Passage, length: int, keep: Keep) -> int:
        """Cut the result to its first `length` characters, and return how many that saves."""
        if (result.shown or len(result.text)) <= length + _CUT_NOTE:
            return 0
        id = keep(result.text) if result.shown is None else result.kept_as
        note = f"This is cut at character {length}, to save room."
        if id is not None:
            note += f' Read on with delegation_read(id="{id}", offset={length}).'
        short = Passage(f"{result.text[:length]}\n{note}", "result", length, id)

        entry = self.conversation.entries[index]
        assert isinstance(entry, Input)
        passages = tuple(short if each is result else each for each in entry.passages)
        self.conversation.entries[index] = attrs.evolve(entry, passages=passages)
        return len(result.text) - len(short.text)

    # Then, old turns give way to a summary

    def old_entries(self) -> int:
        """How many entries to summarise. It is 0 if that is not needed, or would not help."""
        if self.size() <= self.room:
            return 0
        count = self._last_turn()
        if self.size(count) + self.summary_size > self.room:  # the latest turn is itself too long
            count = len(self.conversation.entries)
        return count if self.size(0, count) > 2 * self.summary_size else 0

    def transcript(self, count: int) -> str:
        """Those entries as plain text, which any model can be sent without tools."""
        lines = []
        for entry in self.conversation.entries[:count]:
            if isinstance(entry, Input):
                lines.append(f"{'Result' if entry.call else 'User'}: {entry.text}")
                continue
            if entry.text:
                lines.append(f"Agent: {entry.text}")
            lines += [f"Agent calls {call.name}: {call.arguments}" for call in entry.calls]
        return "\n\n".join(lines)

    def replace(self, count: int, summary: str) -> None:
        """Put the summary in their place. The prompt stays, and so do notes not yet read."""
        entries, prompt = self.conversation.entries, self.conversation.prompt
        unread = [
            passage
            for entry in entries[self._last_turn() : count]
            if isinstance(entry, Input)
            for passage in entry.passages
            if passage.kind == "note"
        ]
        passages = (Passage(summary, "summary"), *unread)
        if any(isinstance(entry, Input) and prompt in entry.passages for entry in entries[:count]):
            passages = (prompt, *passages)
        entries[:count] = [Input(passages)]


def without_middle(text: str, length: int) -> str:
    """The text's start and, at greater length, its end."""
    if len(text) <= length:
        return text
    head = length // 3
    return f"{text[:head]}\n[...]\n{text[head - length :]}"
