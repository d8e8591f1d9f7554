"""Telling a model's answer from the reasoning that it wrote in front of it."""

import re

_OPENING = re.compile(r"\s*<(think|thinking|thought)>")
_LONE_CLOSING = re.compile(r"(^|(?<=[.!?]))</think>", re.MULTILINE)
"""It begins a line or follows a sentence, as a tag that an answer only mentions does not."""


def without_thinking(text: str) -> str:
    """What follows the leading blocks of reasoning. A block that never closes leaves nothing."""
    start = 0
    while opening := _OPENING.match(text, start):
        closing = f"</{opening[1]}>"
        end = text.find(closing, opening.end())
        if end < 0:
            return ""
        start = end + len(closing)
    if start:
        return text[start:].lstrip()

    # Some chat templates write the opening tag themselves, so only the closing one arrives.
    lone = _LONE_CLOSING.search(text)
    if lone and "<think>" not in text[: lone.start()]:
        return text[lone.end() :].lstrip()
    return text
